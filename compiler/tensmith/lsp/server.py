"""Answers an editor over standard input and output."""

from __future__ import annotations

import asyncio
import sys
from contextlib import redirect_stdout
from importlib.metadata import version

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from .completion import TRIGGERS, completions
from .diagnostics import diagnostics
from .document import Document
from .hints import hints
from .hover import hover

# In seconds. A burst of keys is checked once, after its last.
_PAUSE = 0.05


class Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts, since pygls applies an edit as if a form feed or U+2028 ended a line.
        super().__init__("tensmith", version("tensmith"), types.TextDocumentSyncKind.Full)
        self.documents: dict[str, Document] = {}
        self.checks: dict[str, asyncio.TimerHandle] = {}

    def document(self, uri: str) -> Document:
        """It is parsed once for each version that is asked about."""
        file = self.workspace.get_text_document(uri)
        if uri not in self.documents or self.documents[uri].text != file.source:
            units = file.position_codec.client_num_units
            self.documents[uri] = Document(file.source, file.filename or uri, units)
        return self.documents[uri]

    def check(self, uri: str) -> None:
        found = diagnostics(self.document(uri))
        self.publish(uri, found, self.workspace.get_text_document(uri).version)

    def publish(self, uri: str, found: list[types.Diagnostic], of_version: int | None) -> None:
        self.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(uri, found, of_version)
        )

    def cancel_check(self, uri: str) -> None:
        if pending := self.checks.pop(uri, None):
            pending.cancel()


def _opened(ls: Server, params: types.DidOpenTextDocumentParams) -> None:
    ls.check(params.text_document.uri)


def _changed(ls: Server, params: types.DidChangeTextDocumentParams) -> None:
    ls.cancel_check(uri := params.text_document.uri)
    ls.checks[uri] = asyncio.get_running_loop().call_later(_PAUSE, ls.check, uri)


def _closed(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    ls.cancel_check(uri := params.text_document.uri)
    ls.documents.pop(uri, None)
    ls.publish(uri, [], None)


def _hints(ls: Server, params: types.InlayHintParams) -> list[types.InlayHint]:
    return hints(ls.document(params.text_document.uri), params.range)


def _hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    return hover(ls.document(params.text_document.uri), params.position)


def _completions(ls: Server, params: types.CompletionParams) -> types.CompletionList:
    return completions(ls.document(params.text_document.uri), params.position)


def serve() -> None:
    server = Server()
    server.feature(types.TEXT_DOCUMENT_DID_OPEN)(_opened)
    server.feature(types.TEXT_DOCUMENT_DID_CHANGE)(_changed)
    server.feature(types.TEXT_DOCUMENT_DID_CLOSE)(_closed)
    server.feature(types.TEXT_DOCUMENT_INLAY_HINT)(_hints)
    server.feature(types.TEXT_DOCUMENT_HOVER)(_hover)
    server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(TRIGGERS))(_completions)
    protocol = sys.stdout.buffer
    with redirect_stdout(sys.stderr):  # a stray print would break the stream
        server.start_io(sys.stdin.buffer, protocol)
