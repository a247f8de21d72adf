"""`train` and `tune`. See docs/training.md.

`ibp_training` and `finetuning` import torch, and so do `fitting` and `backbone`, which use them. Import those
four only after `require_train_extra`. The rest needs no extra, and `import` uses it too.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable

from lapproof.errors import InputError


def require_train_extra(job: str = "Training", packages: Iterable[str] = ("torch",)) -> None:
    """Refuse the job if one of these packages is not installed. None of them is imported."""
    for package in packages:
        if not importlib.util.find_spec(package):
            raise InputError(
                f"{job} needs {package}, which is not installed. Install lapproof with its 'train' extra: "
                "pip install '.[train]' in the checkout."
            )
