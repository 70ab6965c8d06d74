"""Installs the pretend GPU when torch is imported, and so costs Ray's own processes nothing."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _AfterTorch:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch":
            return None
        spec: Any = PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_and_install(module: Any) -> None:
            load(module)
            from scripts.testbed.pretend_gpu.runtime import install

            install(os.environ["PRETEND_GPU"])

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, _AfterTorch())
