"""How backends say that another rank has gone. The words alone prove nothing: anyone can raise them."""

import re

_PEER_IS_GONE = re.compile(
    r"Connection closed by (?:remote )?peer|ncclRemoteError|remote process exited"
    r"|failed to recv, got 0 bytes|NCCL communicator was aborted"
    r"|(?:gloo|DistNetworkError).{0,200}"
    r"(?:Connection reset by peer|Connection refused|Broken pipe|Socket (?:unexpectedly )?closed)",
    re.IGNORECASE,
)


def sounds_like_lost_peer(message: str) -> bool:
    return bool(_PEER_IS_GONE.search(message))
