"""The services that hold files, and the one parser of addresses. It imports no client.

No other code tests a scheme. It asks here:

    parse(text)                     its service, scheme, bucket and name. It never raises
    service_of(text).can("stage")   what that service can do; `.name` is for messages
    is_local(text)                  a path, even a relative one, or file://
    is_whole(text)                  it needs no folder before it: an absolute path, or it has a scheme
    is_key(text)                    it could be a file's key: whole, and in a known service
    checked(text, "outputs")        `parse` for a setting. It refuses a service that cannot do that
    storage_for(text)               the object that reads and writes there

An address with an unknown scheme belongs to `UNKNOWN`, which can do nothing. It is never a local path.
"""

from __future__ import annotations

import re
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from batchmap.errors import ConfigError

if TYPE_CHECKING:
    from batchmap.clouds.aws import AwsAccess
    from batchmap.clouds.gcp import GoogleAccess
    from batchmap.host import Host
    from batchmap.storage.place import Storage

Ability = Literal["list", "stage", "outputs", "tidy", "events", "requester_pays"]
_ALL: frozenset[Ability] = frozenset(get_args(Ability))


class Service(NamedTuple):
    # Such as "gs://". Empty for local files.
    scheme: str
    # For messages.
    name: str
    # Its class, as "module:name". The module is imported on first use.
    place: str
    abilities: frozenset[Ability]
    # What an address names between its scheme and the next slash.
    top: str = "bucket"
    # Whether requester_pays= must name a project.
    bills_a_project: bool = False
    # Whether a paused upload looks like a finished file, so that only its next version shows the rest.
    shows_uploads: bool = False

    def can(self, ability: Ability) -> bool:
        return ability in self.abilities

    @property
    def has_buckets(self) -> bool:
        """Names are then plain text, in which a slash, even a doubled one, is a character like any other."""
        return self.top == "bucket"


GCS = Service("gs://", "Cloud Storage", "batchmap.storage.gcs:GcsStorage", _ALL, bills_a_project=True)
S3 = Service("s3://", "S3", "batchmap.storage.s3:S3Storage", _ALL - {"events"})
# It ignores requester_pays=, so that a folder can stand in for a bucket.
LOCAL = Service("", "a local folder", "batchmap.storage.local:LocalStorage", _ALL - {"events"}, top="")
SFTP = Service(
    "sftp://",
    "SFTP",
    "batchmap.storage.sftp:SftpStorage",
    frozenset({"list"}),
    top="host",
    shows_uploads=True,
)
UNKNOWN = Service("?://", "an unknown service", "", frozenset(), top="")

SERVICES = (
    GCS,
    S3,
    SFTP,
    LOCAL,
)
_BY_SCHEME = {"file://": LOCAL} | {each.scheme: each for each in SERVICES}
_SCHEME_NAMES = "|".join(["gcs", *(scheme.removesuffix("://") for scheme in _BY_SCHEME if scheme)])
# A password may hold / and @. Digits and a slash are taken for a port, unless the next name holds the @.
_WITH_PASSWORD = re.compile(r"\s*\w+://?[^/:{\[]+:(?!\d+/[^/@]*(/|$)).*@", re.DOTALL)
_SPELL_THE_SCHEME = "Start it with gs:// or s3://, and give it as text, since Path() drops a slash."

# For each ability: the setting that needs it, and what is said if the service lacks it.
_REFUSALS: dict[Ability, tuple[str, str]] = {
    "list": ("The pattern", "Files() cannot list {scheme}. Use {schemes} or a local path."),
    "stage": ("staging=", "staging= is {text!r}. Give a folder such as 'gs://bucket/batchmap'."),
    "outputs": ("The output", "An output cannot go to {scheme}. Use {schemes} or a local path."),
    "tidy": ("move_to=", "move_to= is {text!r}. Give a folder in {either}, or a local one."),
    "events": (
        "The pattern",
        "events= works only with {names}, and {text} is not a {either} pattern. "
        "Remove events=, and each run lists the files.",
    ),
    "requester_pays": ("The pattern", "requester_pays= works only with {names}, and not {text}. Remove it."),
}


class Address(NamedTuple):
    """Not a URL: `#`, `?` and `%` are ordinary characters."""

    service: Service
    # As it was written, with its "://". Empty for a plain path.
    scheme: str
    # All that follows the scheme.
    rest: str

    @property
    def is_local(self) -> bool:
        return self.service is LOCAL

    @property
    def bucket(self) -> str:
        """Or host. Empty for a local address."""
        return "" if self.is_local else self.rest.partition("/")[0]

    @property
    def name(self) -> str:
        """All that follows the bucket and its slash."""
        return self.rest if self.is_local else self.rest.partition("/")[2]

    def __str__(self) -> str:
        """With its scheme in lower case, and with no file://."""
        return self.rest if self.is_local else self.scheme.lower() + self.rest


@lru_cache  # A worker asks about each file's addresses many times.
def parse(text: str) -> Address:
    scheme, separator, rest = text.partition("://")
    if not separator:
        return Address(LOCAL, "", text)
    return Address(_BY_SCHEME.get(scheme.lower() + separator, UNKNOWN), scheme + separator, rest)


def service_of(text: str) -> Service:
    return parse(text).service


def is_local(text: str) -> bool:
    return parse(text).is_local


def is_whole(text: str) -> bool:
    return text.startswith("/") or "://" in text


def is_key(text: str) -> bool:
    """A listing gives each scheme in lower case."""
    return text.startswith(tuple(scheme or "/" for scheme in _BY_SCHEME))


def checked(text: str, ability: Ability) -> Address:
    """A setting's address. Raises `ConfigError` if its scheme is mistyped, or its service lacks the ability."""
    if _WITH_PASSWORD.match(text):  # First, since other errors show the address.
        raise ConfigError(
            f"{_REFUSALS[ability][0]} holds a password, which would be stored with each file. Take it out. "
            "A source's login comes from conn_id=, or outside Airflow from BATCHMAP_SOURCE_PASSWORD. "
            "If it is a port and the @ is in a folder's name, give the port with the login."
        )
    refuse_mistyped_scheme(text, _REFUSALS[ability][0])
    if not (address := parse(text)).service.can(ability):
        raise refusal(text, ability)
    return address


def refusal(text: str, ability: Ability) -> ConfigError:
    """What `checked` raises, for a caller that also refuses the address for a reason of its own."""
    able = [each for each in SERVICES if each.scheme and each.can(ability)]
    return ConfigError(
        _REFUSALS[ability][1].format(
            text=text,
            scheme=parse(text).scheme,
            schemes=", ".join(each.scheme for each in able),
            either=" or ".join(each.scheme for each in able),
            names=" or ".join(each.name for each in able),
        )
    )


def refuse_mistyped_scheme(address: str, what: str, remedy: str = _SPELL_THE_SCHEME) -> None:
    """Such as `gs:/a` or `s3//a`. `what` names the setting, to start a sentence."""
    if "://" not in address and re.match(rf"\s*({_SCHEME_NAMES})(:|//)", address, re.IGNORECASE):
        raise ConfigError(f"{what} {address!r} would be a local folder. {remedy}")


def storage_for(
    uri: str,
    google: GoogleAccess | None = None,
    aws: AwsAccess | None = None,
    *,
    payer: str | bool | None = None,
    endpoint: str | None = None,
    host: Host | None = None,
    conn_id: str | None = None,
) -> Storage:
    """The service of that address. Each logs in with its own arguments, and has a default for what is missing.

    `payer` is a source's `requester_pays`, for use with the default credentials. `host` and `conn_id` are for
    a service that is neither Google's nor Amazon's. A job has no host, and uses its own environment.
    """
    if (service := service_of(uri)) is UNKNOWN:
        raise refusal(uri, "list")
    module, _, name = service.place.partition(":")
    kind: type[Storage] = getattr(import_module(module), name)
    return kind(google=google, aws=aws, payer=payer, endpoint=endpoint, host=host, conn_id=conn_id)
