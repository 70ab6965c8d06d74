"""Have compressed-tensors 0.14.0.1, the last to know the sparse formats, read Shardline's back.

    python -m scripts.check_sparse [--env DIR]

It is installed into an environment of its own, with the transformers that it needs. Each bitmask
export of a tiny model must give exactly the weights of the same job in the ordinary format.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[1]
SCHEMES = ("none", "W8A8", "FP8", "FP8_DYNAMIC")
FORMATS = {"sparse-bitmask": 0.6, "sparse-24-bitmask": "2:4"}


def old_python(environment: Path) -> Path:
    python = environment / "bin/python"
    if not any(environment.glob("lib/*/site-packages/compressed_tensors-0.14.0.1*")):
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        pins = (ROOT / "constraints.txt").read_text().split()
        wanted = [next(pin for pin in pins if pin.startswith("torch==")), "accelerate"]
        subprocess.run(
            [python, "-m", "pip", "install", "-q", *wanted, "compressed-tensors==0.14.0.1"],
            check=True,
        )
    return python


def write_exports(work: Path) -> None:
    from orchestrator import quantize
    from scripts.readback import decode
    from scripts.tiny import save_tiny, token_rows

    source = save_tiny("llama", work / "source", layers=2)
    rows = token_rows([64] * 8)
    for layout, sparsity in FORMATS.items():
        for scheme in SCHEMES:
            job = {"scheme": scheme, "sparsity": sparsity, "ignore": "*.o_proj", "quiet": True}
            quantize(source, work / "plain", rows, overwrite=True, **job)
            quantize(source, out := work / f"{layout} {scheme}", rows, sparse_format=layout, **job)
            save_file(decode(work / "plain"), work / f"{out.name}.expected")


def read_exports(work: Path) -> bool:
    """This runs in the old environment, and uses nothing of Shardline."""
    import compressed_tensors
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import apply_quantization_config
    from transformers import AutoConfig, AutoModelForCausalLM

    right = []
    for expected in sorted(work.glob("*.expected")):
        export = str(work / expected.stem)
        if "24" in expected.stem:
            config = AutoConfig.from_pretrained(export)
            del config.transformers_weights  # as the error of `from_pretrained` says
            model = AutoModelForCausalLM.from_pretrained(export, config=config, dtype=torch.float32)
        else:  # `from_pretrained` takes these steps on the meta device, where this format fails
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(work / "source"))
            compressor = ModelCompressor.from_pretrained(export)
            apply_quantization_config(model, compressor.quantization_config)
            compressor.compress_model(model)
            for path in Path(export).glob("*.safetensors"):
                for key, value in load_file(path).items():
                    model.get_parameter(key).requires_grad_(False).data = value
            compressor.decompress_model(model)
        finite = bool(model(torch.arange(3, 20)[None]).logits.isfinite().all())
        state = model.state_dict()
        wanted = load_file(expected)
        wrong = [key for key, value in wanted.items() if not torch.equal(state[key], value)]
        right.append(finite and not wrong)
        verdict = f"all {len(wanted)} tensors equal" if right[-1] else f"WRONG: {wrong[:3]}"
        print(f"compressed-tensors {compressed_tensors.__version__}, {expected.stem}: {verdict}")
    return len(right) == len(SCHEMES) * len(FORMATS) and all(right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", type=Path, default=ROOT / ".venv-sparse")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.read:
        sys.exit(not read_exports(args.read))
    python = old_python(args.env)
    with tempfile.TemporaryDirectory() as work:
        write_exports(Path(work))
        sys.exit(subprocess.run([python, "-P", __file__, "--read", work]).returncode)


if __name__ == "__main__":
    main()
