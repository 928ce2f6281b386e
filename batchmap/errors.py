"""The errors that batchmap raises. A message names the cause and the remedy; code goes by the class."""


class BatchmapError(Exception):
    """Base of every batchmap error. `fix` is a shell command that mends it, where one is known."""

    def __init__(self, *args: object, fix: str | None = None) -> None:
        super().__init__(*args)
        self.fix = fix


class ConfigError(BatchmapError, ValueError):
    """A setting is wrong or a permission is missing. Trying again will not help."""


class NotThere(ConfigError):
    """The bucket, folder or job does not exist."""


class Denied(ConfigError):
    """The credentials work, but lack a permission."""


class LargeBacklog(ConfigError):
    """The first listing found more than was likely meant. Its arguments are the finding and the choices."""

    def __str__(self) -> str:
        return self.worded("Set start_from= on the Pipeline")

    def worded(self, how_to_set: str) -> str:
        return f"{self.args[0]} {how_to_set}: {self.args[1]}"


class NoSetting(ConfigError):
    """A connection was not found."""


class NoLedger(NoSetting):
    """Nothing says where the ledger is."""


class Unreadable(BatchmapError):
    """One file cannot be read, for a reason of its own. Its neighbours may be fine."""


class Unavailable(BatchmapError):
    """A service or the ledger did not answer. The request may or may not have taken effect."""


class Throttled(Unavailable):
    """The request was turned away for quota, or never sent for want of a token, so it had no effect."""


def missing_extra(extra: str, needed_for: str) -> ConfigError:
    from batchmap.installation import install_command

    fix = install_command(extra)
    return ConfigError(f"{needed_for} needs batchmap's '{extra}' extra. Run: {fix}", fix=fix)
