"""The folders that a program may really write to, because they only spare it a download or a compilation."""

import os
import re

# In the folder of a series of runs: each cache that was written to, on a line of its own.
USED_CACHES = "caches"

# Each variable, and the folder below its value.
_VARIABLES = {
    "TORCH_HOME": "hub",
    "TORCH_EXTENSIONS_DIR": "",
    "TORCHINDUCTOR_CACHE_DIR": "",
    "TRITON_CACHE_DIR": "",
    "HF_HUB_CACHE": "",
    "HF_DATASETS_CACHE": "",
    "HF_MODULES_CACHE": "",
}
_IN_HUGGING_FACE_HOME = ("hub", "datasets", "modules", "assets", "xet")
# Not all of ~/.cache: some programs keep their checkpoints there.
_IN_USERS_CACHE = ("torch", "torch_extensions", "matplotlib")
# Known by their names wherever they are: Hugging Face's `cache_dir=`, compiled kernels, and libraries' bytecode.
_BY_NAME = re.compile(
    r".*?[\\/](models--[^\\/]+|datasets--[^\\/]+|torchinductor_[^\\/]+|\.triton"
    r"|(site|dist)-packages[\\/](.*[\\/])?__pycache__)(?=[\\/]|$)"
)


def cache_folders() -> list[str]:
    """As the environment names them now, since a program may set these variables itself."""
    variables, join = os.environ, os.path.join
    users = variables.get("XDG_CACHE_HOME") or join("~", ".cache")
    hugging_face = variables.get("HF_HOME") or join(users, "huggingface")
    return [
        *(join(variables[name], below) for name, below in _VARIABLES.items() if variables.get(name)),
        *(join(hugging_face, name) for name in _IN_HUGGING_FACE_HOME),
        *(join(users, name) for name in _IN_USERS_CACHE),
    ]


def cache_by_name(path: str) -> str | None:
    found = _BY_NAME.match(path)
    return found[0] if found else None


def is_inside(path: str, folder: str) -> bool:
    return os.path.normcase(os.path.join(path, "")).startswith(os.path.normcase(os.path.join(folder, "")))
