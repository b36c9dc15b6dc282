"""An editor, as far as a language server can tell: pygls's client, and a server in a process."""

import asyncio
import sys

import pytest

PATIENCE = 120  # seconds, after which a server that has not answered never will


class Editor:
    def __init__(self, *encodings):
        from lsprotocol import types
        from pygls.lsp.client import LanguageClient

        self.types, self.loop = types, asyncio.new_event_loop()
        self.client, self.published = LanguageClient("test", "1"), asyncio.Queue()
        self.complaints, self.uri, self.version = [], None, 0
        self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(
            lambda params: self.published.put_nowait(params)
        )
        self.client.feature(types.WINDOW_SHOW_MESSAGE)(lambda x: self.complaints.append(x))
        self.wait(self.client.start_io(sys.executable, "-m", "tensmith", "lsp", "--stdio"))
        general = types.GeneralClientCapabilities(position_encodings=encodings or None)
        self.ask("initialize", types.InitializeParams(types.ClientCapabilities(general=general)))
        self.client.initialized(types.InitializedParams())

    def wait(self, coroutine):
        return self.loop.run_until_complete(asyncio.wait_for(coroutine, PATIENCE))

    def ask(self, method, params):
        return self.wait(getattr(self.client, f"{method}_async")(params))

    def open(self, text):
        self.version += 1
        self.uri = f"untitled:caf%C3%A9%20{self.version}.mlir"
        item = self.types.TextDocumentItem(self.uri, "mlir", self.version, text)
        self.client.text_document_did_open(self.types.DidOpenTextDocumentParams(item))

    def change(self, text):
        self.version += 1
        file = self.types.VersionedTextDocumentIdentifier(self.version, self.uri)
        whole = self.types.TextDocumentContentChangeWholeDocument(text)
        self.client.text_document_did_change(self.types.DidChangeTextDocumentParams(file, [whole]))

    def close(self):
        self.client.text_document_did_close(self.types.DidCloseTextDocumentParams(self.file))

    @property
    def file(self):
        return self.types.TextDocumentIdentifier(self.uri)

    def diagnostics(self, closed=False):
        while True:
            found = self.wait(self.published.get())
            if (found.uri, found.version) == (self.uri, None if closed else self.version):
                return list(found.diagnostics)

    def hints(self, first=0, last=2**31 - 1):
        lines = self.types.Range(self.types.Position(first, 0), self.types.Position(last, 0))
        found = self.ask("text_document_inlay_hint", self.types.InlayHintParams(self.file, lines))
        return [(x.position.line, x.position.character, x.label) for x in found]

    def hover(self, *at):
        params = self.types.HoverParams(self.file, self.types.Position(*at))
        return self.ask("text_document_hover", params)

    def completions(self, *at):
        params = self.types.CompletionParams(self.file, self.types.Position(*at))
        return list(self.ask("text_document_completion", params).items)

    def quit(self):
        """The server has to end by itself, without a complaint all along."""
        self.ask("shutdown", None)
        self.client.exit(None)
        _, said = (
            self.wait(self.client._server.wait()),
            self.wait(self.client._server.stderr.read()),
        )
        self.wait(self.client.stop())
        self.loop.close()
        assert (self.client._server.returncode, said, self.complaints) == (0, b"", [])


def _editor(*encodings):
    pytest.importorskip("pygls", reason="needs pygls: pip install pygls")
    yield (editor := Editor(*encodings))
    editor.quit()


@pytest.fixture(scope="session")
def editor():
    yield from _editor()


@pytest.fixture
def utf8_editor():
    yield from _editor("utf-8")
