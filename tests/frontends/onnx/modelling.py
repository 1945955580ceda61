"""Writes small ONNX models in the text syntax, and compares a session with a reference."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from fusewright.onnx import InferenceSession


def model_of(text, opset=18, **weights):
    imports = f'["" : {opset}, "com.microsoft" : 1, "local" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {text}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def session_of(text, opset=18, **weights):
    return InferenceSession(model_of(text, opset, **weights).SerializeToString())


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def onnx_runtime(model):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return runtime.InferenceSession(model.SerializeToString(), options)


def assert_agrees(model, *calls, reference=ReferenceEvaluator, tolerance=1e-4):
    """Each call lists the inputs. Gives the number of native calls in each plan that was made."""
    ours, theirs = InferenceSession(model.SerializeToString()), reference(model)
    for inputs in calls:
        feeds = {x.name: np.asarray(y) for x, y in zip(ours.get_inputs(), inputs, strict=True)}
        for got, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(got * 1.0, expected * 1.0, tolerance, tolerance)
    return [len(plan._stages) for plan in ours._numbered.values() if plan]
