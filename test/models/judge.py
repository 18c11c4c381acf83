"""transformers as the judge of a GPU's runs. The yardstick is its own BF16 error."""

from pathlib import Path
from types import ModuleType

from runs import Run, Scores, rms_difference

AGREEMENT = 2.0
PRECISIONS = ("float32", "bfloat16")


class Judge:
    """One checkpoint in transformers, in both precisions."""

    def __init__(self, oracle: ModuleType, folder: Path, device: str) -> None:
        self.oracle = oracle
        self.models = [oracle.load(folder, dtype, device) for dtype in PRECISIONS]

    def scores_like(self, tokens: list[int], ours: Scores) -> list[Scores]:
        return [self.oracle.scores_like(model, tokens, ours) for model in self.models]

    def errors(self, *runs: Run) -> tuple[float, float]:
        """Our distance from FP32 over the runs' outputs, and BF16's."""
        ours: Scores = []
        exact: Scores = []
        rounded: Scores = []
        for run in runs:
            fp32, bf16 = self.scores_like(run.tokens, run.output_scores)
            ours, exact, rounded = ours + run.output_scores, exact + fp32, rounded + bf16
        return rms_difference(ours, exact), rms_difference(rounded, exact)

    def phase_errors(self, run: Run) -> dict[str, tuple[float, float]]:
        """Likewise, over the prefill and over the decodes of a run whose prompt was scored."""
        ours = run.prompt_scores + run.output_scores
        exact, rounded = self.scores_like(run.tokens, ours)
        phases = {"prefill": slice(len(run.prompt)), "decode": slice(len(run.prompt), None)}
        return {
            phase: (rms_difference(ours[part], exact[part]), rms_difference(rounded[part], exact[part]))
            for phase, part in phases.items()
        }


def scores_while_fed_alike(first: Run, second: Run) -> tuple[Scores, Scores]:
    """Both runs' scores, up to and including the first position where they chose differently."""
    forks = [at for at, (a, b) in enumerate(zip(first.output, second.output, strict=True)) if a != b]
    count = forks[0] + 1 if forks else len(first.output)
    return first.output_scores[:count], second.output_scores[:count]
