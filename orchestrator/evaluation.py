"""`evaluate`: refuse what can be refused cheaply, start the workers, and compare two models."""

import tempfile
from pathlib import Path
from typing import Any

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Evaluation, flags_as_settings
from orchestrator.cluster.pool import open_pool
from orchestrator.data.rows import select_rows
from orchestrator.planning.hub import locate


def evaluate(
    original: str | Path, checkpoint: str | Path, data: Any, **options: Any
) -> dict[str, Any]:
    """Perplexity, KL and top-token agreement of a checkpoint. Keywords are as the flags."""
    settings = Evaluation.parse(flags_as_settings(options))
    rows = select_rows(data, settings)
    folders = locate(original, settings.revision), locate(checkpoint)
    progress = Progress(settings.quiet)
    scratch_folder = tempfile.TemporaryDirectory(prefix="shardline-")
    with scratch_folder as scratch, open_pool(settings, progress.say) as pool:
        from orchestrator.planning.model_info import ModelInfo
        from orchestrator.schedules.comparison import Comparison

        model_info = ModelInfo(folders[0], settings.trust_remote_code)
        model_info.check(model_info.encoder.small_examples(rows))
        comparison = Comparison(model_info, samples := model_info.encode(rows, settings.seq_len))
        candidate = comparison.admit(folders[1])
        pool.start(settings, Path(scratch))
        dtype = pool.compute_dtype(settings, model_info.checkpoint.dtype)
        for notice in (*samples.notices, *pool.notices):
            progress.notice(notice)
        return comparison.run(pool, candidate, dtype, settings.batch_tokens, progress)
