"""Cuts a sampler run into steps.

ComfyUI has no hook per step, only the sampler's callback, which fires after the first model evaluation of a step. So
a step begins where the last evaluation before its callback begins, and lasts until the next step does. Time spent
inside the callback (the preview) belongs to no step.
"""

from collections import deque

from .clock import Clock, Mark


class StepTimeline:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.steps = 0
        self.evaluations = 0
        self.first_callback_ms = 0.0
        self.known_ms: list[float] = []
        self._marks = [clock.mark()]  # since the last callback: its end, then the start of each evaluation
        self._unread: deque[tuple[int, Mark, Mark]] = deque()  # step, start, end

    def begin_evaluation(self) -> None:
        self.evaluations += 1
        self._marks.append(self.clock.mark())

    def enter_callback(self) -> None:
        start = self._marks[0]
        if self.steps and len(self._marks) > 1:
            self._unread.append((self.steps - 1, start, self._marks[-1]))
            start = self._marks[-1]
        self._unread.append((self.steps, start, self.clock.mark()))
        self.steps += 1

    def leave_callback(self) -> None:
        self._marks = [self.clock.mark()]

    def finish(self) -> None:
        """The work after the last callback belongs to the last step, or is the only step if none fired."""
        if self.evaluations:
            self.steps = max(self.steps, 1)
        if self.steps:
            self._unread.append((self.steps - 1, self._marks[0], self.clock.mark()))

    def step_ms(self, wait: bool) -> list[float]:
        """Each step's time so far. Without `wait`, only what the device has already done."""
        if wait and self._unread:
            self._unread[-1][2].synchronize()
        while self._unread and self._unread[0][2].query():
            step, start, end = self._unread.popleft()
            elapsed = start.elapsed_time(end)
            if not self.known_ms:
                self.first_callback_ms = elapsed
            if step == len(self.known_ms):
                self.known_ms.append(0.0)
            self.known_ms[step] += elapsed
        return list(self.known_ms)
