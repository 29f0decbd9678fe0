"""Which paths hold secrets. The file tools, the shell's sandbox and indexing follow this one rule."""

import re
from collections.abc import Iterable
from functools import cache

_DATA = "{json,yml,yaml,toml,ini,cfg,conf,txt,csv,xml,enc,yml.enc}"
SECRETS = (
    "{.env,.env.*,.env-*,.env_*,.env~,*.env,.envrc,.dev.vars,*.tfvars,*.tfstate,*.tfstate.*}",
    "*.{pem,key,p8,p12,pfx,ppk,jks,keystore,kdbx}",
    "id_{rsa,dsa,ecdsa,ed25519}*",
    "{.ssh,.gnupg,.aws,.azure,.kube,.secrets,.perdure}",
    "{credentials,.credentials,.git-credentials,.netrc,_netrc,.npmrc,.pypirc,.pgpass,.my.cnf,.htpasswd,kubeconfig}",
    f"{{*credentials*,secret,secrets,secrets.*,.secrets,client_secret*,service?account*key*}}.{_DATA}",
    f"**/secrets/*.{_DATA}",
    "{service?account,token}.json",
    "**/{.docker/config.json,.config/gcloud,.config/gh}",
)
_TEMPLATES = r"\.env\.(?:example|sample|template)\Z"
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def glob_regex(pattern: str) -> str:
    """A regex for relative paths, with no anchor at its end. A glob with no slash matches at any depth."""

    def translate(glob: str) -> str:
        return re.sub(r"(?s)\*\*/?|\{[^{}]*\}|\[!?[\w.-]+\]|.", piece, glob)

    def piece(match: re.Match[str]) -> str:
        text = match[0]
        if text in _WILDCARDS or len(text) == 1:
            return _WILDCARDS.get(text) or re.escape(text)
        if text[0] == "[":  # web frameworks have folders such as [user-id], so it also stands for itself
            is_set = "--" not in text and all(low <= high for low, high in re.findall(r"([\w.])-([\w.])", text))
            return f"(?:{text.replace('!', '^/')}|{re.escape(text)})" if is_set else re.escape(text)
        return f"(?:{'|'.join(map(translate, text[1:-1].split(',')))})"

    pattern = pattern.rstrip("/")
    return ("^" if "/" in pattern else "(?:^|/)") + translate(pattern.removeprefix("./").lstrip("/"))


class Secrets:
    """The usual homes of secrets, and the globs in `deny`. Case is ignored, as some file systems ignore it."""

    def __init__(self, deny: Iterable[str] = (), prefix: str = "") -> None:
        self._deny, self._prefix = tuple(deny), prefix
        self.regex = _any_of((*SECRETS, *self._deny))
        """Matches templates too, so it is only for a quick first pass."""

    def under(self, prefix: str) -> "Secrets":
        """For paths that the model knows by this prefix. A glob may include it or not."""
        return Secrets(self._deny, f"{prefix}/") if prefix else self

    def __contains__(self, path: str) -> bool:
        if re.search(_any_of(SECRETS), re.sub(_TEMPLATES, "template", path)):
            return True
        return bool(self._deny) and any(re.search(_any_of(self._deny), name) for name in (path, self._prefix + path))


@cache
def _any_of(globs: tuple[str, ...]) -> str:
    return f"(?is)(?:{'|'.join(map(glob_regex, globs))})(?:/|$)"
