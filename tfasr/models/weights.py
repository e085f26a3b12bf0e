"""Loading weights by name: everything is compared first, so a failed load changes nothing."""

import io
import logging
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import h5py
import keras
import numpy as np

from tfasr import storage
from tfasr.errors import ModelError
from tfasr.keras_private import layers_by_key
from tfasr.models import frozen_files

logger = logging.getLogger(__name__)

Groups = dict[str, dict[str, Any]]  # layer's key, then variable's key


@dataclass(frozen=True)
class WeightReport:
    """What loading did with each weight, by name."""

    copied: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # in the model alone
    misshapen: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # in the file alone
    other_optimizer: bool = False  # the file has an optimizer's state that does not fit the compiled one

    def problems(self, most: int = 12) -> str:
        kinds = {"Missing": self.missing, "Of another shape": self.misshapen, "Not in the model": self.unused}
        return " ".join(
            f"{kind} ({len(names)}): {', '.join(names[:most])}{', ...' * (len(names) > most)}."
            for kind, names in kinds.items()
            if names
        )


def own_variables(owner: Any) -> dict[str, Any]:
    store: dict[str, Any] = {}
    owner.save_own_variables(store)
    return store


def weights_by_name(model: keras.Model) -> dict[str, keras.Variable]:
    """Each weight by a name that is the same in every process, such as "encoder/subsampling/projection/kernel"."""
    return {
        _name(key, slot, variable): variable
        for key, layer in layers_by_key(model).items()
        for slot, variable in _weights_of(layer).items()
    }


def groups_of(model: keras.Model) -> Groups:
    """What a file of this model's weights would hold."""
    layers = layers_by_key(model).items()
    return {key: {slot: weight.numpy() for slot, weight in _weights_of(layer).items()} for key, layer in layers}


def read_groups(path: storage.PathLike) -> Groups:
    """The arrays in a `.keras` or `.weights.h5` file. A small checkpoint's are completed with the frozen ones."""
    groups = _read_file(path)
    if (checksum := groups.get("", {}).get(frozen_files.CHECKSUM)) is not None:
        for key, arrays in _read_file(frozen_files.find_frozen(path, int(checksum))).items():
            groups[key] = arrays | groups.get(key, {})
    return groups


def _read_file(path: storage.PathLike) -> Groups:
    groups: Groups = {}

    def collect(name: str, node: Any) -> None:
        key, found, slot = f"/{name}".rpartition("/vars/")
        if found and isinstance(node, h5py.Dataset):
            if node.external or node.is_virtual:
                raise ValueError("it points into other files")
            values = node[()]
            groups.setdefault(key[1:], {})[slot] = values.view("bfloat16") if "dtype" in node.attrs else values

    with storage.open_read(path) as file:
        try:
            in_archive = file.read(2) == b"PK"
            file.seek(0)
            source = io.BytesIO(zipfile.ZipFile(file).read("model.weights.h5")) if in_archive else file
            with h5py.File(source, "r") as weights:
                weights.visititems(collect)
        except (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
            raise ModelError(f"{path} is damaged, or is neither a .keras nor a .weights.h5 file: {error}") from None
    return groups


def assign_groups(model: keras.Model, groups: Groups, *, source: str, strict: bool) -> WeightReport:
    """Copies the arrays whose key and shape match. If `strict`, any that do not are an error."""
    report, plan, layers = WeightReport(), [], layers_by_key(model)
    for key, layer in layers.items():
        for slot, variable in _weights_of(layer).items():
            name, values = _name(key, slot, variable), groups.get(key, {}).get(slot)
            if values is None and variable.name.startswith("lora_kernel"):  # an ordinary model's file
                plan.append((variable, variable.numpy() * (variable.name == "lora_kernel_a")))
            elif values is None:
                report.missing.append(name)
            elif values.shape != tuple(variable.shape):
                report.misshapen.append(f"{name} is {list(variable.shape)} here but {list(values.shape)} there")
            else:
                report.copied.append(name)
                plan.append((variable, values))
    for key, arrays in groups.items():
        if key.split("/")[0] != "optimizer" and (key in layers or (len(arrays) and not _is_metric(arrays))):
            known = own_variables(layers[key]) if key in layers else {}
            report.unused.extend(f"{key}/{slot}" for slot in arrays if slot.isdigit() and slot not in known)
    if strict and report.problems():
        raise ModelError(
            f"The weights in {source} do not fit this model. {report.problems()} "
            "To copy those that match, pass by_name=True."
        )
    for variable, values in plan:
        variable.assign(values)
    return report


def assign_optimizer(optimizer: keras.optimizers.Optimizer, arrays: Mapping[str, np.ndarray], source: str) -> bool:
    shapes = {slot: tuple(variable.shape) for slot, variable in own_variables(optimizer).items()}
    if shapes != {slot: values.shape for slot, values in arrays.items()}:
        logger.warning("The optimizer's state in %s is that of another optimizer, and was not loaded.", source)
        return False
    optimizer.load_own_variables(arrays)
    return True


def _weights_of(layer: keras.layers.Layer) -> dict[str, keras.Variable]:
    return {slot: value for slot, value in own_variables(layer).items() if isinstance(value, keras.Variable)}


def _is_metric(arrays: Mapping[str, np.ndarray]) -> bool:
    return not any(values.ndim for values in arrays.values())


def _name(key: str, slot: str, variable: keras.Variable) -> str:
    return f"{key}/{slot if variable.name.startswith('variable') else variable.name}".lstrip("/")
