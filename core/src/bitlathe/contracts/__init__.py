"""The types that pass between the core and its plugins. Import them from here."""

from bitlathe.contracts._bitstream import pack_bits, unpack_bits
from bitlathe.contracts._block import Block, Layer, Sample, Stage, Statistics
from bitlathe.contracts._data import DataSource, Measure, Prediction, Row
from bitlathe.contracts._forks import is_forked
from bitlathe.contracts._layout import Change, LayerCall, LayerSpec, Layout, Link, Slot, Task
from bitlathe.contracts._limits import GridLimits
from bitlathe.contracts._network import Floats, Network
from bitlathe.contracts._panels import Panel
from bitlathe.contracts._plan import Choice, Plan, PlannedLayer, Runtime
from bitlathe.contracts._products import has_bfloat16, operand, product
from bitlathe.contracts._recipe import Dialect, LinkRule, Method, Reading, Recipe, Rule, Step
from bitlathe.contracts._results import Quality, Result, Verification
from bitlathe.contracts._rotations import Rotation, hadamard
from bitlathe.contracts._running import Answer, Chat, Check, RunningModel
from bitlathe.contracts._tokenizer import read_tokenizer
from bitlathe.contracts._weights import (
    Grid,
    QuantizedWeight,
    Scheme,
    StoredTensors,
    TensorSpec,
    nearest_level,
)

__all__ = [
    "Answer",
    "Block",
    "Change",
    "Chat",
    "Check",
    "Choice",
    "DataSource",
    "Dialect",
    "Floats",
    "Grid",
    "GridLimits",
    "Layer",
    "LayerCall",
    "LayerSpec",
    "Layout",
    "Link",
    "LinkRule",
    "Measure",
    "Method",
    "Network",
    "Panel",
    "Plan",
    "PlannedLayer",
    "Prediction",
    "Quality",
    "QuantizedWeight",
    "Reading",
    "Recipe",
    "Result",
    "Rotation",
    "Row",
    "Rule",
    "RunningModel",
    "Runtime",
    "Sample",
    "Scheme",
    "Slot",
    "Stage",
    "Statistics",
    "Step",
    "StoredTensors",
    "Task",
    "TensorSpec",
    "Verification",
    "hadamard",
    "has_bfloat16",
    "is_forked",
    "nearest_level",
    "operand",
    "pack_bits",
    "product",
    "read_tokenizer",
    "unpack_bits",
]
