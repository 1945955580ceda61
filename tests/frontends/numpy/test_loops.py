"""Python's loops and branches run in the kernel, and keep Python's rules."""

import _thread
import math
import threading
import time

import numpy as np
import pytest

import fusewright as fw
from fusewright.graph.control import Loop, nested_in
from tests.support.jitting import agree, assert_same, integers, is_whole, normal, outcome


def recurrence(x):
    y = np.empty_like(x)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = 0.1 * x[i] + 0.9 * y[i - 1]
    return y


def wraps_around(x):
    for i in range(len(x)):
        x[i] += x[i - 1] - x[-1 - i]


def sum_that_starts_as_an_int(x):
    total, count = 0, 0
    for value in x:
        if value < 0:
            continue
        total += value
        count += 1
    return total, count, total / count


def searches(x):
    for i, value in enumerate(reversed(x), 1):
        if value > 1.2:
            found = i + value
            break
    else:
        found = 0
    return found


def returns_from_a_nest(x):
    for i in range(len(x)):
        for j in range(i):
            if abs(x[i] - x[j]) < 0.05:
                return i, j
    return -1, -1


def newton(x):
    guess, steps = abs(x) + 1, 0
    while abs(guess * guess - abs(x)).max() > 1e-9:
        guess = (guess + abs(x) / guess) / 2
        steps += 1
    return guess, steps


def sorts_by_insertion(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


def moving_slices(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        out[i] = x[max(0, i - 3) : i + 1].mean() + x[:i] @ x[:i] + x[i : i + 5].max()
    return out


def swaps_buffers(x):
    old, new = x, x.copy()
    for _ in range(7):
        new[1:-1] = (old[2:] + old[:-2]) / 2
        old, new = new, old
    return old, new


def rebinds_an_argument(x):
    for step in range(9):
        previous = x
        x = np.roll(x, 1) * 0.5 + step
    return x - previous


def writes_before_it_rebinds(x):
    for _ in range(6):
        x += 1
        x = x * 0.5
    return x


def python_scalars(x):
    best, state = -math.inf, 7
    for a, b in zip(x[:-1], x[::-1], strict=False):
        state = (state * 1103515245 + 12345) % 2**31
        best = max(best, math.hypot(a, b) + int(a * 4) // 3 + state / 2**31, 0)
    return best, state


def small_arrays(x):
    total = np.zeros(3)
    for i in range(len(x) - 1):
        step = np.array([x[i], x[i + 1], 1])
        total += step / np.linalg.norm(step)
    return total


def a_list_of_parameters(x):
    weights = [x * 0, x * 1]
    for _ in range(8):
        weights = [w - 0.1 * (w - x) for w in weights]
    return weights


def escape_times(x):
    counts = np.zeros(len(x), int)
    for i in range(len(x)):
        z, c = 0j, complex(x[i], 0.3)
        while abs(z) < 2 and counts[i] < 20:
            z = z * z + c
            counts[i] += 1
    return counts


@pytest.mark.parametrize(
    "function",
    [
        *(recurrence, wraps_around, sum_that_starts_as_an_int, searches, returns_from_a_nest),
        *(newton, sorts_by_insertion, moving_slices, swaps_buffers, rebinds_an_argument),
        *(writes_before_it_rebinds, python_scalars, small_arrays, a_list_of_parameters),
        escape_times,
    ],
)
def test_a_loop_is_one_kernel_for_any_length(function, compiles):
    compiled = fw.jit(function)
    for length in (21, 30, 45, 33):
        assert_same(*(outcome(f, [normal(length, dtype=float)]) for f in (compiled, function)))
    assert is_whole(compiled), fw.explain(compiled, normal(21, dtype=float))[:900]
    assert len(compiles) == 2
    assert any(isinstance(node, Loop) for node in nested_in(compiles[-1]))


def test_slices_and_rows_at_places_from_data():
    def product(starts, columns, values, x):
        y = np.zeros(len(starts) - 1)
        for row in range(len(y)):
            own = slice(starts[row], starts[row + 1])
            y[row] = values[own] @ x[columns[own]]
            for k in range(starts[row], starts[row + 1]):
                y[row] += values[k]
        return y

    def eliminate(a):
        for k in range(len(a)):
            pivot = k + np.argmax(abs(a[k:, k]))
            a[[k, pivot]] = a[[pivot, k]]
            a[k + 1 :] -= np.outer(a[k + 1 :, k] / a[k, k], a[k])
        return a[a[:, -1].argmax()]

    starts = np.array([0, 2, 2, 5, 6, 9, 12])
    agree(product, starts, integers(-7, 7, 12), normal(12, dtype=float), normal(7, dtype=float))
    agree(eliminate, normal(7, 7, dtype=float))


def test_the_number_of_rounds_costs_no_compilation(compiles):
    def decay(x, steps):
        for step in range(steps):
            x *= float(np.exp(-step / steps))

    compiled = fw.jit(decay)
    for steps in (9, 20, 3000, 1, 7):
        assert_same(*(outcome(f, (normal(9, dtype=float), steps)) for f in (compiled, decay)))
    assert len(compiles) == 2


def test_a_variable_is_unbound_or_of_its_first_type_after_no_round():
    def last(x, n):
        total = 0
        for i in range(n):
            total += x[i]
        return total, i

    def positives(x):
        total = 0
        for value in x:
            total = total + value if value > 0 else total
        return total

    compiled = fw.jit(last)
    assert_same(compiled(normal(9), 8), last(normal(9), 8))
    with pytest.raises(UnboundLocalError):
        compiled(normal(9), 0)
    compiled = agree(positives, normal(9))
    assert_same(compiled(-abs(normal(9))), 0)


def test_an_int_that_outgrows_64_bits_stays_right():
    def product(x, n):
        result = 1
        for k in range(1, n):
            result *= k
            x[0] += 1
        return result

    compiled = fw.jit(product)
    for n in (15, 20, 40):
        assert_same(*(outcome(f, (np.zeros(2), n)) for f in (compiled, product)))


def test_only_python_raises_for_a_division_by_zero():
    def inverses(x, convert):
        for i in range(len(x)):
            x[i] = 1 / convert(x[i])

    for convert in (float, np.float64, int):
        agree(inverses, np.array([4.0, 2, 8, 1, 0, 5]), convert)


def test_an_index_error_leaves_exactly_the_earlier_writes():
    def count(bins, picks):
        for i in range(len(picks)):
            bins[picks[i]] += 1

    def overrun(x):
        for i in range(len(x)):
            x[i] = x[i + 2]

    compiled = agree(count, np.zeros(4), np.array([0, 1, -1, 3, 3, 2]))
    picks = np.array([0, 1, -1, 4, 3, 2])
    assert_same(*(outcome(f, (np.zeros(4), picks)) for f in (compiled, count)))
    agree(overrun, normal(9))


def test_an_assertion_on_data_is_a_check():
    def checked(x):
        for i in range(len(x)):
            assert x[i] < 9, f"{x[i]} is large"
            x[i] += 1

    compiled, x = agree(checked, normal(8)), np.arange(4, 12, dtype=np.float32)
    with pytest.raises(AssertionError, match=r"9\.0 is large"):
        compiled(x)
    assert list(x) == [5, 6, 7, 8, 9, 9, 10, 11]


def test_a_variable_that_may_be_an_argument_or_a_new_array():
    def normalised(x):
        if x.sum() > 1:
            x = x / x.sum()
        x[0] = 0
        return x

    compiled = fw.jit(normalised)
    for scale in (1, 0.01, 2):
        assert_same(*(outcome(f, [np.full(5, scale, float)]) for f in (compiled, normalised)))


def test_a_loop_with_a_library_call_has_its_body_compiled_once(compiles):
    def sweep(x):
        for _step in range(50):
            x = np.sort(x * 0.5 + np.sin(x)) + 1
        return x

    agree(sweep, normal(9, dtype=float), strict=False)
    assert len(compiles) == 2


def test_a_list_of_arrays_of_many_lengths_compiles_its_body_once(compiles):
    def spreads(rows):
        return [row.mean() - row.min() for row in rows]

    agree(spreads, [normal(n) for n in range(5, 45)], strict=False)
    assert len(compiles) == 2


def test_ctrl_c_stops_a_loop_and_a_handler_sees_its_progress():
    def spin(x):
        while x[0] >= 0:
            x[1] += 1

    def train(x):
        try:
            while x[0] >= 0:
                x = x + 1
        except KeyboardInterrupt:
            return x[0] > 0

    for function in (spin, train):
        compiled = fw.jit(function)
        compiled(np.array([-1.0, 0]))
        threading.Timer(1, _thread.interrupt_main).start()
        try:
            assert compiled(np.zeros(2))
        except KeyboardInterrupt:
            assert function is spin


def test_a_loop_sees_a_flag_that_another_thread_sets():
    class Worker:
        is_stopped = False

        def run(self, x):
            for _ in range(10**12):
                x = np.cos(x)
                if self.is_stopped:
                    break
            return time.monotonic()

    worker = Worker()
    threading.Timer(0.3, setattr, (worker, "is_stopped", True)).start()
    assert fw.jit(Worker.run)(worker, normal(5)) > 0
