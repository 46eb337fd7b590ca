"""Prices European options by the Black-Scholes formula. Three results come out of one kernel. Needs SciPy."""

import numpy as np
from scipy.special import ndtr

import fusion as fx
from examples.command_line import main


@fx.jit
def price(spot, strike, years, rate, volatility):
    """The prices of the call and the put, and the call's delta."""
    spread = volatility * np.sqrt(years)
    upper = (np.log(spot / strike) + rate * years) / spread + spread / 2
    present_strike = strike * np.exp(-rate * years)
    delta = ndtr(upper)
    call = spot * delta - present_strike * ndtr(upper - spread)
    return call, call - spot + present_strike, delta


def make_arguments(rng, size):
    return rng.uniform(50, 150, size), rng.uniform(50, 150, size), rng.uniform(0.1, 3, size), 0.03, 0.25


if __name__ == "__main__":
    main(price, make_arguments, size=1_000_000)
