"""Removal of credentials from URIs, including credentials that are not percent-encoded."""

import re

_URI = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]{0,31})://(?P<rest>.*?)(?=[A-Za-z][\w+.-]{0,31}://|\Z)", re.DOTALL)
_VALID_USERINFO = re.compile(r"[\w.~%!$&'()*+,;=:-]*", re.ASCII)
_USERINFO_AND_HOST = re.compile(rf"({_VALID_USERINFO.pattern})@[a-z0-9][a-z0-9._-]{{2,}}(:\d+)?([/?]|\Z)", re.ASCII)
_HOST_ONLY = re.compile(r"(\[[\w:.%]*\]|[^:/?@]*)(?P<port>:\d+)?([/?]|\Z)")
_SECRET_OPTION = re.compile(
    r"(?i)(?<=[?&])[\w-]*(sig|secret|token|pass|pwd|key|credential|auth)[\w-]*=[^&]*(&[^&=]+(?=&|\Z))*&?"
)
_BUCKET_SCHEMES = "s3", "gs", "gcs"  # these have no port, so digits after a colon start a secret key
_NAMED_SCHEMES = "abfs", "abfss", "wasb", "wasbs", "az", "hdfs", "viewfs"  # NAME@host is a container or a user


def _find_userinfo(scheme: str, rest: str) -> str:
    """Return what precedes the host's `@`. Unless the authority is well formed, that is the last `@` of `rest`."""
    if match := _USERINFO_AND_HOST.match(rest):
        return match[1]
    if (match := _HOST_ONLY.match(rest)) and not (match["port"] and scheme in _BUCKET_SCHEMES):
        return ""
    return rest.rpartition("@")[0]


def _parse_scheme(text: str) -> str:
    return text.lower().removeprefix("fsspec+")


def has_unescaped_credentials(uri: str) -> bool:
    """Return True for credentials that a parser would read as the host or the path, and quote in its errors."""
    scheme, _, rest = uri.partition("://")
    return not _VALID_USERINFO.fullmatch(_find_userinfo(_parse_scheme(scheme), rest))


def _remove_userinfo(uri: re.Match[str]) -> str:
    scheme = _parse_scheme(uri["scheme"])
    userinfo = _find_userinfo(scheme, uri["rest"])
    if userinfo in ("", "anonymous") or (scheme in _NAMED_SCHEMES and re.fullmatch(r"[\w.$-]+", userinfo)):
        return uri[0]
    return f"{uri['scheme']}://{uri['rest'][len(userinfo) + 1 :]}"


def redact_secrets(text: str) -> str:
    """Remove the credentials and the secret options of each URI in a location or a message."""
    return _SECRET_OPTION.sub("", _URI.sub(_remove_userinfo, text)) if "://" in text else text
