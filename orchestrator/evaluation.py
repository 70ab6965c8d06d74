"""`evaluate`: refuse what can be refused cheaply, start the workers, and compare two models."""

import tempfile
from pathlib import Path
from typing import Any

from orchestrator.cluster.crew import open_crew
from orchestrator.data.rows import select_rows
from orchestrator.hub import locate
from orchestrator.progress import Progress
from orchestrator.settings import Evaluation, flags_as_settings


def evaluate(
    original: str | Path, checkpoint: str | Path, data: Any, **options: Any
) -> dict[str, Any]:
    """Perplexity, KL and top-token agreement of a checkpoint. Keywords are as the flags."""
    settings = Evaluation.parse(flags_as_settings(options))
    rows = select_rows(data, settings)
    folders = locate(original, settings.revision), locate(checkpoint)
    progress = Progress(settings.quiet)
    scratch_folder = tempfile.TemporaryDirectory(prefix="shardline-")
    with scratch_folder as scratch, open_crew(settings, progress.say) as crew:
        from orchestrator.schedules.comparison import Comparison
        from orchestrator.survey import Survey

        survey = Survey(folders[0], settings.trust_remote_code)
        survey.check(survey.encoder.small_examples(rows))
        comparison = Comparison(survey, samples := survey.encode(rows, settings.seq_len))
        candidate = comparison.admit(folders[1])
        crew.start(settings, Path(scratch))
        dtype = crew.compute_dtype(settings, survey.checkpoint.dtype)
        for notice in (*samples.notices, *crew.notices):
            progress.notice(notice)
        return comparison.run(crew, candidate, dtype, settings.batch_tokens, progress)
