"""Where the API server is, and how to prove who we are."""

from pathlib import Path

import anyio
from kubernetes_asyncio import client, config

from gpustat_svc.errors import StartError


async def load(settings: client.Configuration, kubeconfig: Path | None) -> None:
    """Never from ~/.kube/config, which could be any cluster's. Raises StartError."""
    if not kubeconfig:
        try:
            config.load_incluster_config(client_configuration=settings)
        except config.ConfigException as error:
            raise StartError(f"Outside a pod, give --kubeconfig. {error}") from error
        return
    try:
        await _load_file(settings, kubeconfig)
    except Exception as error:  # The library lets every error of a malformed file through.
        raise unusable(kubeconfig, error) from error


def unusable(kubeconfig: Path | None, error: Exception) -> StartError:
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        file = error.filename or "a program or file that it names"
        cause = str(error.strerror) if file == str(kubeconfig) else f"{file}: {error.strerror}"
    else:
        cause = " ".join(str(error).split())[:300]
    what = f"{kubeconfig} as a kubeconfig" if kubeconfig else "the pod's service account"
    return StartError(f"Cannot use {what}: {cause}")


async def _load_file(settings: client.Configuration, kubeconfig: Path) -> None:
    # The library would take an absent file for an empty one.
    if not (await anyio.Path(kubeconfig).read_bytes()).strip():
        raise ValueError("it is empty")
    loader = await config.load_kube_config(
        str(kubeconfig), client_configuration=settings, persist_config=False
    )
    if not getattr(loader, "host", ""):
        raise ValueError("its current cluster has no server")
    # A tokenFile ends in a line break, which no header can hold.
    settings.api_key = {name: token.strip() for name, token in settings.api_key.items()}
