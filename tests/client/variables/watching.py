"""A cell that lets a test count a transfer's bytes, and act in the middle of it."""

WATCH = """
    import contextlib, os, socket, threading, types, zlib
    from unittest import mock
    from jupyter_spmd.client.connection.requests import HubConnection
    from jupyter_spmd.transfer.direct import DirectConnection

    held = jupyter_spmd.client.session.default.link

    @contextlib.contextmanager
    def watched(halfway=lambda: None, half=2**23):
        seen, once = types.SimpleNamespace(by_hub=0, directly=0, direct=None), threading.Lock()

        def counting(cls, name, way, measure):
            plain = getattr(cls, name)
            def counted(self, *arguments):
                result = plain(self, *arguments)
                vars(seen)[way] += measure(result, *arguments)
                if cls is DirectConnection:
                    seen.direct = self
                if seen.by_hub + seen.directly > half and once.acquire(blocking=False):
                    halfway()
                return result
            return mock.patch.object(cls, name, counted)

        with (
            counting(DirectConnection, "write", "directly", lambda count, _: count),
            counting(DirectConnection, "readinto", "directly", lambda count, _: count),
            counting(HubConnection, "deliver", "by_hub", lambda _, frame: len(frame)),
            counting(HubConnection, "send", "by_hub", lambda _, m, n=0, payload=b"": len(payload)),
        ):
            yield seen
"""
