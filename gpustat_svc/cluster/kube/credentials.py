"""Loads the API server's address and the credentials for it."""

from pathlib import Path

import anyio
from kubernetes_asyncio import client, config

from gpustat_svc._base.errors import StartError


async def load(settings: client.Configuration, kubeconfig: Path | None) -> None:
    """Fill `settings` from a kubeconfig, or else the pod's service account. Raises StartError.

    There is no fallback to ~/.kube/config, which could point at any cluster.
    """
    if not kubeconfig:
        try:
            config.load_incluster_config(client_configuration=settings)
        except config.ConfigException as error:
            raise StartError(f"Outside a pod, give --kubeconfig. {error}") from error
        return
    try:
        await _load_file(settings, kubeconfig)
    except Exception as error:  # A malformed file can make the library raise any exception.
        raise load_error(kubeconfig, error) from error


def load_error(kubeconfig: Path | None, error: Exception) -> StartError:
    """Return the error to show when credentials cannot be loaded, with the cause on one line."""
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        file = error.filename or "a program or file that it names"
        cause = str(error.strerror) if file == str(kubeconfig) else f"{file}: {error.strerror}"
    else:
        cause = " ".join(str(error).split())[:300]
    what = f"{kubeconfig} as a kubeconfig" if kubeconfig else "the pod's service account"
    return StartError(f"Cannot use {what}: {cause}")


async def _load_file(settings: client.Configuration, kubeconfig: Path) -> None:
    # The library treats a missing file like an empty one, so its error would not name the cause.
    if not (await anyio.Path(kubeconfig).read_bytes()).strip():
        raise ValueError("it is empty")
    loader = await config.load_kube_config(
        str(kubeconfig), client_configuration=settings, persist_config=False
    )
    if not getattr(loader, "host", ""):
        raise ValueError("its current cluster has no server")
    # The library keeps a tokenFile's trailing newline, which is not valid in an HTTP header.
    settings.api_key = {name: token.strip() for name, token in settings.api_key.items()}
