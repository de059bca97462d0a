"""The full-screen display of `watch`. It is the only module that imports prompt_toolkit."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from prompt_toolkit import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.input import Input, create_input, create_pipe_input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import (
    BufferControl,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.processors import BeforeInput
from rich.style import Style
from rich.text import Text

from gpustat_client import NodeState
from gpustat_svc.cli.render.screen import stdout_console
from gpustat_svc.cli.servers import NODE_TIMEOUT_SECONDS, Servers
from gpustat_svc.cli.snapshots import is_selection
from gpustat_svc.cli.watch.content import Content, DisplayPage, Line
from gpustat_svc.model.node_names import distinct
from gpustat_svc.model.usage_filter import UsageFilter

# Many nodes send their snapshots at different moments, so their updates are drawn together.
MANY_NODES_REDRAW_SECONDS = 0.5
ONE_NODE_TIMEOUT_SECONDS = 10.0
ESCAPE_KEY_TIMEOUT_SECONDS = 0.1


def run_display(servers: Servers, wanted: UsageFilter, request: dict[str, Any]) -> None:
    """Run until the user quits. Raises GpuStatsError if the only server cannot be reached."""
    with ExitStack() as stack:
        # Without a keyboard the display still runs, on an input that never ends.
        keyboard = create_input() if sys.stdin and sys.stdin.isatty() else None
        display = Display(
            servers, wanted, request, keyboard or stack.enter_context(create_pipe_input())
        )
        was_terminated = asyncio.run(display.run())
    if was_terminated:  # The terminal is restored now, so the signal can have its usual effect.
        signal.raise_signal(signal.SIGTERM)
        sys.exit(128 + signal.SIGTERM)  # The first process of a container ignores the signal.


class Display:
    """A page that scrolls, above a line with the keys."""

    def __init__(
        self, servers: Servers, wanted: UsageFilter, request: dict[str, Any], keyboard: Input
    ) -> None:
        timeout = ONE_NODE_TIMEOUT_SECONDS if servers.is_one else NODE_TIMEOUT_SECONDS
        self._fleet = servers.fleet(timeout, **request, on_update=self._on_update)
        self._redraw_delay = 0 if servers.is_one else MANY_NODES_REDRAW_SECONDS
        self._redraw_timer: asyncio.TimerHandle | None = None
        self._node_count = len(servers.addresses)
        self._wanted = wanted
        self._console = stdout_console()
        self._content = Content(is_selection=is_selection(request))
        self._page: DisplayPage | None = None  # None when it must be made anew.
        self._top = 0  # The number of the body's first line on the screen.
        self._filter = Buffer(multiline=False, on_text_changed=lambda _: self._apply_filter())
        self._main = Window(
            FormattedTextControl(self._draw_page, focusable=True, show_cursor=False)
        )
        prompt = Window(BufferControl(self._filter, [BeforeInput("Filter: ", "bold")]), height=1)
        keys = Window(FormattedTextControl(self._draw_keys), height=1, style="reverse")
        rows = [self._main, ConditionalContainer(prompt, Condition(self._shows_filter)), keys]
        self._app: Application[bool] = Application(
            Layout(HSplit(rows)), key_bindings=self._bind_keys(), full_screen=True, input=keyboard
        )
        self._app.ttimeoutlen = self._app.timeoutlen = ESCAPE_KEY_TIMEOUT_SECONDS

    async def run(self) -> bool:
        """Return whether SIGTERM, and not the user, ended the display."""
        async with self._fleet:
            first, *others = self._fleet.nodes
            if first.error and not others:  # This usually means a wrong address, so do not retry.
                raise first.error
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._exit, True)
            try:
                return await self._app.run_async()
            except EOFError:  # The terminal has been closed.
                return False

    def _bind_keys(self) -> KeyBindings:
        bindings, is_typing = KeyBindings(), has_focus(self._filter)

        def bind(keys: str, action: Callable[[], object], when: Any = ~is_typing) -> None:
            def handle(_event: KeyPressEvent) -> None:
                action()

            for key in keys.split():
                bindings.add(key, filter=when)(handle)

        bind("q Q", self._exit)
        bind("c-c <sigint>", self._exit, when=True)
        bind("c-z", lambda: self._app.suspend_to_background(), when=True)
        bind("up k", lambda: self._scroll(-1))
        bind("down j", lambda: self._scroll(1))
        bind("pageup b", lambda: self._scroll(-self._body_height()))
        bind("pagedown space", lambda: self._scroll(self._body_height()))
        bind("home g", lambda: self._scroll(-sys.maxsize))
        bind("end G", lambda: self._scroll(sys.maxsize))
        bind("s", lambda: self._change(self._content.next_order))
        bind("tab", lambda: self._change(lambda: self._content.switch_listing(self._node_count)))
        bind("/", lambda: self._app.layout.focus(self._filter))
        bind("enter", lambda: self._app.layout.focus(self._main), when=is_typing)
        bind("escape", self._clear_filter, when=True)
        return bindings

    def _exit(self, was_terminated: bool = False) -> None:
        if self._app.is_running and not self._app.is_done:
            self._app.exit(result=was_terminated)

    def _on_update(self, node: NodeState) -> None:
        self._content.record(node)
        if not self._redraw_timer:
            loop = asyncio.get_running_loop()
            self._redraw_timer = loop.call_later(self._redraw_delay, self._redraw)

    def _redraw(self) -> None:
        self._redraw_timer = self._page = None
        self._app.invalidate()

    def _change(self, action: Callable[[], None]) -> None:
        action()
        self._page, self._top = None, 0

    def _apply_filter(self) -> None:
        self._content.filter_text, self._page, self._top = self._filter.text, None, 0

    def _clear_filter(self) -> None:
        self._filter.text = ""
        self._app.layout.focus(self._main)

    def _shows_filter(self) -> bool:
        return bool(self._filter.text) or self._app.layout.has_focus(self._filter)

    def _current_page(self) -> DisplayPage:
        columns = self._app.output.get_size().columns
        if not self._page or columns != self._console.width:
            self._console.width = columns
            nodes = distinct(self._fleet.nodes)
            self._page = self._content.page(nodes, self._wanted, self._console)
        return self._page

    def _body_height(self) -> int:
        below = 2 if self._shows_filter() else 1
        return max(1, self._app.output.get_size().rows - len(self._current_page().fixed) - below)

    def _scroll(self, lines: int) -> None:
        last_top = len(self._current_page().body) - self._body_height()
        self._top = max(0, min(self._top + lines, last_top))

    def _draw_page(self) -> StyleAndTextTuples:
        self._scroll(0)  # The page may have become shorter.
        page, fragments = self._current_page(), StyleAndTextTuples()
        for line in (*page.fixed, *page.body[self._top : self._top + self._body_height()]):
            fragments += [*self._fragments(line), ("", "\n")]
        return fragments[:-1]

    def _fragments(self, line: Line) -> StyleAndTextTuples:
        """Return a line that rich has styled, as the fragments that prompt_toolkit draws."""
        segments = line.render(self._console) if isinstance(line, Text) else line
        return [(_style_name(segment.style), segment.text) for segment in segments]

    def _draw_keys(self) -> StyleAndTextTuples:
        content, total = self._content, len(self._current_page().body)
        if self._app.layout.has_focus(self._filter):
            keys = {"Enter": "keep", "Esc": "clear", "": "Try a node, user, model, pod or `free`."}
        else:
            keys = {
                "q": "quit",
                "j/k" if self._console.options.ascii_only else "↑↓": "scroll",
                "Esc" if content.filter_text else "/": "clear" if content.filter_text else "filter",
                "Tab": content.next_listing(self._node_count),
                "s": f"sort: {content.order}",
            }
        self._scroll(0)
        if total > self._body_height():
            keys[f"{self._top + 1}-{self._top + self._body_height()}"] = f"of {total}"
        fragments = StyleAndTextTuples()
        for key, meaning in keys.items():
            fragments += [("bold", f" {key}"), ("", f" {meaning} ")]
        return fragments


def _style_name(style: Style | None) -> str:
    """Return prompt_toolkit's name for a style. The colors are those of the user's theme."""
    if not style:
        return ""
    color = f"ansi{style.color.name}" if style.color else ""
    return color + (" bold" if style.bold else "") + (" dim" if style.dim else "")
