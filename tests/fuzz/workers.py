"""Keeps the fuzzer alive when a program takes its process down."""

import multiprocessing

from fuzz.running import Case, Failure, describe

import zellige

_SECONDS_PER_PROGRAM = 60


def _serve(connection):
    zellige.disable_cache()
    while True:
        source, targets = connection.recv()
        try:
            case = Case(source)
        except Exception as error:
            connection.send({"interpreter": describe(error)})
        else:
            connection.send({target: case.check(target) for target in targets})


class Worker:
    """Checks programs in another process, which a crash, a hang or a GPU fault may end."""

    process = None

    def check(self, source, targets):
        if self.process is None:
            self.connection, other_end = multiprocessing.Pipe()
            self.process = multiprocessing.get_context("fork").Process(
                target=_serve, args=[other_end], daemon=True
            )
            self.process.start()
            other_end.close()
        self.connection.send((source, targets))
        try:
            failures = self.connection.recv() if self.connection.poll(_SECONDS_PER_PROGRAM) else "hang"
        except EOFError:
            failures = "crash"
        if isinstance(failures, str) or any(failures[t] for t in failures if t.startswith("cuda")):
            self.close()
        if not isinstance(failures, str):
            return failures
        if len(targets) > 1:
            return {target: self.check(source, [target]).get(target) for target in targets}
        return {next(iter(targets), "interpreter"): Failure(failures, "")}

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process = None
