"""The program that a `Worker`'s process runs, and the messages between it and its parent."""

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import IO, Any, Literal

import cloudpickle

type ReplyKind = Literal["item", "done", "error", "compiling"]


def send_message(pipe: IO[bytes], message: bytes) -> None:
    """Write a length-prefixed message."""
    with contextlib.suppress(OSError, ValueError):  # the other process has exited, which the reading thread reports
        pipe.write(len(message).to_bytes(8))
        pipe.write(message)
        pipe.flush()


def receive_messages(pipe: IO[bytes], callback: Callable[[bytes | None], object]) -> None:
    """Call `callback` with each complete message, and with None when the pipe closes."""
    with pipe:
        while (size := int.from_bytes(pipe.read(8))) and len(message := pipe.read(size)) == size:
            callback(message)
    callback(None)


def _detach_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Move the parent's pipes off the standard streams, where other code could read or write them."""
    request_pipe = os.fdopen(os.dup(0), "rb")
    reply_pipe = os.fdopen(os.dup(1), "wb")
    # On Windows, importing numpy hangs while another thread waits on descriptor 0 (numpy's issue 24290).
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    os.dup2(2, 1)
    return request_pipe, reply_pipe


def _serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    request_pipe, reply_pipe = _detach_standard_streams()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    reply_lock = threading.Lock()

    def enqueue_request(message: bytes | None) -> None:
        if message is None:  # the parent has exited
            os._exit(0)
        requests.put(message)

    def send_reply(kind: ReplyKind, value: Any) -> None:
        message = cloudpickle.dumps((kind, value))
        with reply_lock:
            send_message(reply_pipe, message)

    threading.Thread(target=receive_messages, args=(request_pipe, enqueue_request), daemon=True).start()
    from svmqp.utils.compile_timer import compile_timer  # imports numpy, so the streams must be detached first

    compile_timer.listeners.append(partial(send_reply, "compiling"))
    while True:
        try:
            generator, args = cloudpickle.loads(requests.get())
            for item in generator(*args):
                send_reply("item", item)
            send_reply("done", None)
        except Exception as error:
            send_reply("error", error)


if __name__ == "__main__":
    _serve_requests()
