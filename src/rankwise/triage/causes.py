"""The cause of a failure, how much it tells, and when two causes are the same."""

import enum
import functools
import re

import msgspec

from rankwise.records.finding import Location
from rankwise.support.lost_peers import sounds_like_lost_peer

MAX_HEADLINE = 1000
MAX_MESSAGE = 4000


class Weight(enum.IntEnum):
    """Of the errors that a failure left behind, the heaviest are its cause."""

    WRAPPER = enum.auto()
    """Says only that something else failed."""
    HINT = enum.auto()
    """A line of output that speaks of an error."""
    LOST_PEER = enum.auto()
    ABORT = enum.auto()
    """Often a watchdog's answer to a timeout."""
    TIMEOUT = enum.auto()
    INFRASTRUCTURE = enum.auto()
    MENTION = enum.auto()
    """An exception without a traceback."""
    CRASH = enum.auto()
    ERROR = enum.auto()


class Cause(msgspec.Struct, frozen=True, kw_only=True):
    headline: str
    weight: Weight = Weight.ERROR
    message: str = ""
    """What a known failure is matched against: never source code or other output."""
    location: Location | None = None
    ranks: tuple[int, ...] = ()
    stack: str = ""
    test: str = ""
    """The test that the stack itself names."""
    note: str = ""
    is_aftermath: bool = False
    """It came with the test's first error. It must be excused too, but needs no group of its own."""

    @property
    def code(self) -> str:
        """That of a finding or of a compiler's error. A log has it nowhere but in the printed headline."""
        found = re.match(r"error\[([^\]]+)\]", self.headline)
        return found[1] if found else ""

    @property
    def shape(self) -> str:
        return shape_of(self.headline)

    @property
    def is_generic(self) -> bool:
        """Whether unrelated faults give this same message."""
        return self.weight in _GENERIC_WEIGHTS or _is_stock_message(self.headline)

    @property
    def is_assertion(self) -> bool:
        return self.headline.startswith(("assert ", "AssertionError"))

    @property
    def kind(self) -> str:
        """What stays the same when one line fails with other values: the check, or else the whole message."""
        if self.is_assertion:
            return "assertion"
        return f"error[{self.code}]" if self.code else self.shape

    @property
    def only_counts_subtests(self) -> bool:
        return bool(re.fullmatch(r"contains \d+ failed subtests?", self.headline))

    @property
    def points_above(self) -> bool:
        return self.weight is Weight.WRAPPER and bool(_POINTS_ABOVE.search(self.headline))

    def is_like(self, other: "Cause") -> bool:
        """Whether one test failed in the same way twice, perhaps after its lines have moved."""
        if self.shape != other.shape:
            return False
        here, there = self.location, other.location
        if self.is_generic and here and there and here.source and there.source:
            return here.source == there.source
        return True


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_GENERIC_WEIGHTS = frozenset({Weight.WRAPPER, Weight.LOST_PEER, Weight.ABORT, Weight.TIMEOUT, Weight.CRASH})
_POINTS_ABOVE = _any_of(
    r"(?:[Ss]ee|[Cc]heck) (?:the )?(?:root cause|stack ?trace|errors?|logs?|output)[\w ()]{0,30}\babove",
    r"stack ?trace for (?:the )?root cause|Engine core initialization failed|EngineDeadError",
    r"Server (?:exited unexpectedly|failed to start)",
)
_WRAPPER = _any_of(
    _POINTS_ABOVE.pattern,
    r"(?:[Pp]rocess|Thread) \d+ (?:exited with (?:error code|exception)|terminated with (?:exit code|the ))",
    r"ChildFailedError|Process(?:Raised|Exited)Exception|CalledProcessError|RayTaskError|ActorDiedError",
    r"Exception in worker process|[Ss]ubprocess (?:\S+ )?failed \((?:exit code|killed)",
    r"Caught \w+ in (?:DataLoader worker|replica|pin memory)|ExceptionGroup: ",
    r"Expected (?:zero )?exit code|returned non-zero exit status|Error (?:compiling objects|building ext)",
    r"C\+\+ compile error$|^RuntimeError: \S+(?: \d+/\d+)? failed!|worker '\w+' crashed while running",
    r"^AssertionError: function \S+ failed when called with",
)
_STOPPED_FROM_OUTSIDE = _any_of(r"SignalException|^KeyboardInterrupt")
"""A launcher does this to the other ranks when one has failed."""
_TIMEOUT = _any_of(
    r"[Tt]imed out|Timeout(?:Error|Expired)\b|operation timeout|Timeout (?:\(?>|of )|wait timeout"
)
BROKEN_HARDWARE = _any_of(
    r"No space left on device|Disk quota exceeded",
    r"uncorrectable (?:ECC|NVLink) error|fallen off the bus|Driver/library version mismatch",
)
BROKEN_MACHINE = _any_of(BROKEN_HARDWARE.pattern, r"Temporary failure (?:in name resolution|resolving)")
FROM_THE_SYSTEM = _any_of(r"\[Errno -?\d+\]|\(os error \d+\)|CUDA|cuda|NVML|NCCL|GPU")
"""In a test, words about a broken machine count only in the form that the system gives them."""
NETWORK = _any_of(
    r"Temporary failure (?:in name resolution|resolving)|TLS handshake timeout|CondaHTTPError",
    r"Could not resolve host|curl: \((?:6|7|28|35|52|56)\)|fatal: unable to access|RPC failed; ",
    r"50[234]\W{1,3}(?:Server Error|Bad Gateway|Service Unavailable|Gateway Time)",
    r"429\W{1,3}(?:Client Error|Too Many Requests)",
    r"API rate limit exceeded|Failed to download action|Unable to download artifact|E: Failed to fetch",
)
INFRASTRUCTURE = _any_of(
    BROKEN_HARDWARE.pattern,
    NETWORK.pattern,
    r"pod failed to come online|ImagePullBackOff|ErrImagePull|Pod \S+ (?:is unhealthy|was evicted)",
    r"manifest unknown|pull access denied|toomanyrequests",
    r"Error response from daemon(?!.*(?:No such container|is not running|executable file not found))",
    r"Cannot connect to the Docker daemon|Job failed \(system failure\)",
    r"runner has received a shutdown signal|lost communication with the server|[Aa]gent (?:was )?lost",
    r"Could not get lock /var/lib|Failed to initialize NVML|NVIDIA-SMI has failed",
    r"Could not (?:assume role|load credentials)|DUE TO (?:NODE FAILURE|PREEMPTION)",
)
_STOCK_MESSAGE = _any_of(
    r"^[\w.]+:?$|^assert |^AssertionError: assert |^Failed: DID NOT|^\[XPASS|^error\[[a-z-]+\]",
    r"(?:Tensor-likes|Scalars|Arrays) are not|Booleans mismatch|Not equal to tolerance",
    r"^AssertionError: .*(?: [!=]= | is not | not (?:less|greater|found|raised)| unexpectedly | differ)",
    r"index out of range|division by zero|'NoneType' object|^KeyError: \d+$",
)
VARYING = re.compile(
    r"(?<![\w.])/(?:tmp|var/folders|dev/shm)/[^\s'\":]+|\b0x[0-9a-fA-F]+|\b(?=[a-f-]{0,40}\d)[0-9a-f-]{12,}\b"
    r"|\branks? \d+(?:(?:-|, )\d+)*"
    r"|(?<!code )(?<!code: )(?<!status )(?<!Errno )(?<!signal )"  # Such a number says which error it is.
    r"(?<![A-Za-z_\d])-?\d+(?:\.\d+)*(?:e[-+]?\d+)?(?: ?(?:[KMGT]i?B|bytes)\b)?"
)
_LEADS_UP = re.compile(r":$|validation errors? for \w+$")
_OUT_OF_MEMORY = re.compile(r"(?<=out of memory)[.,].*")


@functools.lru_cache(maxsize=4096)
def weigh(headline: str) -> Weight:
    """The weight of an exception."""
    if _WRAPPER.search(headline):
        return Weight.WRAPPER
    if headline.startswith(("assert ", "AssertionError")):
        return Weight.ERROR
    if headline.startswith("Failed: "):  # From `pytest.fail`, in the test's own words.
        return Weight.TIMEOUT if _TIMEOUT.search(headline) else Weight.ERROR
    if INFRASTRUCTURE.search(headline):
        return Weight.INFRASTRUCTURE
    if sounds_like_lost_peer(headline) or _STOPPED_FROM_OUTSIDE.search(headline):
        return Weight.LOST_PEER
    if _TIMEOUT.search(headline):
        return Weight.TIMEOUT
    return Weight.ERROR


def without_memory_figures(headline: str) -> str:
    return _OUT_OF_MEMORY.sub("", headline)


@functools.lru_cache(maxsize=4096)
def shape_of(headline: str) -> str:
    """Without the numbers, addresses and temporary paths, which differ from run to run."""
    shape = VARYING.sub("#", without_memory_figures(headline))
    # pytest leaves out the type of a plain assertion in some places and not in others.
    return shape.replace("AssertionError: assert ", "assert ", 1)


@functools.lru_cache(maxsize=4096)
def _is_stock_message(headline: str) -> bool:
    return bool(_STOCK_MESSAGE.search(headline))


def headline_of(message: str) -> str:
    """The first line, and the next one too if the first only leads up to it, or NCCL's last error."""
    lines = [line.strip() for line in message[:MAX_MESSAGE].splitlines() if line.strip()]
    first = lines[0][:MAX_HEADLINE] if lines else ""
    if "Last error:" in lines[1:4] and "NCCL" in first:
        start = lines.index("Last error:")
        return " ".join([first, *lines[start : start + 2]])[:MAX_HEADLINE]
    leads_up = _LEADS_UP.search(first) and not _WRAPPER.search(first)
    return " ".join(lines[: 2 if leads_up else 1])[:MAX_HEADLINE]


def cause_from(message: str) -> Cause:
    """The cause, when a message is all there is."""
    headline = headline_of(message)
    if not headline:
        return Cause(headline="failed, and the error is not shown", weight=Weight.WRAPPER)
    return Cause(headline=headline, weight=weigh(headline), message=message[:MAX_MESSAGE])
