from trainlane.components.base import component


@component
def download(ticket: str) -> str:
    """Fetch the data and the starting weights, unless the workspace has them."""
    from trainlane.stages import download

    return download.download(ticket)
