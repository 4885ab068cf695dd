"""Explicit Runge–Kutta methods as data."""

from dataclasses import dataclass

Weights = tuple[float, ...]


@dataclass(frozen=True)
class Tableau:
    """Stage i is evaluated at t + nodes[i]·h. Row i of `rows` weighs slopes 0..i to give the next stage's state.

    The last row gives the step's result.
    """

    nodes: Weights
    rows: tuple[Weights, ...]


@dataclass(frozen=True)
class EmbeddedTableau(Tableau):
    """A method that also evaluates its result. That slope serves the error estimate and opens the next step."""

    order: int
    error: Weights
    dense: Weights  # the quartic term of the interpolant within a step


RUNGE_KUTTA = {
    "euler": Tableau(nodes=(0,), rows=((1,),)),
    "midpoint": Tableau(nodes=(0, 1 / 2), rows=((1 / 2,), (0, 1))),
    "heun": Tableau(nodes=(0, 1), rows=((1,), (1 / 2, 1 / 2))),
    # Kutta's 3/8 rule, which is what torchdiffeq, and so the paper, calls rk4.
    "rk4": Tableau(nodes=(0, 1 / 3, 2 / 3, 1), rows=((1 / 3,), (-1 / 3, 1), (1, -1, 1), (1 / 8, 3 / 8, 3 / 8, 1 / 8))),
}

_CLASSIC_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

DOPRI5 = EmbeddedTableau(
    nodes=(0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1),
    rows=(
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    ),
    order=5,
    # Shampine's estimate is two thirds of Dormand and Prince's. torchdiffeq uses it, so NFE compare with the paper's.
    error=tuple(2 / 3 * weight for weight in _CLASSIC_ERROR),
    dense=(
        -12715105075 / 11282082432,
        0,
        87487479700 / 32700410799,
        -10690763975 / 1880347072,
        701980252875 / 199316789632,
        -1453857185 / 822651844,
        69997945 / 29380423,
    ),
)
