"""Reports a failed TLS handshake."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Finding
from agentwatch._diagnosis.finding_text import build_failure_finding, format_failure_subject


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("tls"):
        yield build_failure_finding(
            context,
            group,
            "tls",
            f"{format_failure_subject(group)} failed in the TLS handshake",
            [
                "If a company proxy or a private server signs the certificate, point `SSL_CERT_FILE` at its "
                "CA bundle (`REQUESTS_CA_BUNDLE` for requests). Keep verification on.",
                "Check that the URL's host is the one on the certificate, and that its port serves HTTPS.",
                "Check the certificate's dates, and this machine's clock. Retrying cannot help.",
            ],
        )
