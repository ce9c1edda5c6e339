"""Turns boto3's exceptions into the port's errors."""

import re

from botocore import exceptions as boto

from unibus.driver import BrokerError, ConfigError, Disconnected, UnibusError
from unibus_sqs.errors import BadCredentials, from_code

# botocore gives a connection that broke during the handshake the same class as a bad certificate.
_UNTRUSTED = re.compile("CERTIFICATE|UNKNOWN_CA|doesn't match")
_NO_CREDENTIALS = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.CredentialRetrievalError,
    boto.SSOError,
    boto.TokenRetrievalError,
)


def translate(error: Exception, what: str, key: str) -> UnibusError:
    """The error for an exception of boto3. `key` is the access key's id, which is no secret."""
    if isinstance(error, UnibusError):
        return error
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        fields = error.response.get("Error", {})
        code = {408: "RequestTimeout", 429: "TooManyRequests"}.get(status, str(status))
        if not (fields.get("Code") or "0").isdigit():
            code = fields["Code"]
        elif status in (401, 403):
            code = "AccessDenied"
        # An answer with no code is that of something in between, which may answer better later.
        from_aws = not code.isdigit() or status == 413
        refused = from_aws and status < 500 and not code.startswith("RequestTimeout")
        return from_code(code, fields.get("Message") or "", refused, what, key)
    if isinstance(error, _NO_CREDENTIALS):
        # The text is left out: it can hold whatever a credential process printed.
        return BadCredentials(
            f"The AWS credential chain gave no credentials ({type(error).__name__}). Set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or check the profile or the role."
        )
    if isinstance(error, boto.ProfileNotFound | boto.ConfigParseError):
        return ConfigError(f"The AWS configuration is not usable: {error}")
    if isinstance(error, boto.SSLError) and _UNTRUSTED.search(str(error)):
        return BadCredentials(f"{what}: {error}. The option tls_ca names a private CA.")
    if isinstance(error, boto.ProxyConnectionError):
        return Disconnected(f"{what}: cannot connect to the HTTP proxy.")
    if isinstance(
        error, boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError | OSError
    ):
        return Disconnected(f"{what}: {error}")
    return BrokerError(f"{what}: {type(error).__name__}: {error}")
