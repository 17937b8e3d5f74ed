"""Getting a pretrained model's files, from the Hugging Face Hub or from a folder."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fedjax_act.errors import InputError

_HUB = "hf:"


def locate(source: str, files: Sequence[str]) -> Path:
    """Returns the path that `source` is or, for hf:REPO, a folder with those of its `files`."""
    if not source.startswith(_HUB):
        return Path(source).expanduser()
    if not find_spec("huggingface_hub"):
        raise InputError('it needs the hub\'s client: pip install ".[hub]"')
    from huggingface_hub import snapshot_download  # Slow to import.

    name, _, revision = source.removeprefix(_HUB).partition("@")
    try:
        return Path(snapshot_download(name, revision=revision or None, allow_patterns=[*files]))
    except Exception as error:  # Its client, and the libraries below it, raise many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"could not get its {files[0]} ({cause}). Check the name, or download the repository "
            "and give its folder."
        ) from None
