"""Whether torch can use this machine's cards. Counting them asks the driver, and cannot tell."""

import warnings


def cuda_problem() -> str | None:
    """For a machine that has cards: why they cannot be used, and the remedy."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return None
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:
            cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        else:
            return None
    remedy = (
        f"Install a driver for CUDA {torch.version.cuda}, or a torch that is built for this driver"
        if torch.version.cuda
        else "Install a torch that is built for CUDA"
    )
    return f"torch {torch.__version__} cannot use this machine's GPU ({cause}). {remedy}"
