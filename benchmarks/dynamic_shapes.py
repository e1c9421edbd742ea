"""Models with dynamic axes beside static builds of the same sizes: templates, main loops and estimates.

    python -m benchmarks.dynamic_shapes [MODEL ...] [--gpu a100] [--layers 2] [--loops all] [--verbose]

Each model goes through the compiler's passes once with three profiles, once with none, and once for each static size.
Only the kernels whose main loops are counted are built. It exits with 1 if a target is missed.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click
import torch
import tvm

from benchmarks.export_models import RESNET, classifier, images
from benchmarks.families import encoders
from benchmarks.families.case import Case, exported_program
from benchmarks.sass import count_cubin
from tcsched._base.conditions import holds
from tcsched._base.sizes import evaluate
from tcsched._compiler.codegen.calls import call_unbuilt_kernels
from tcsched._compiler.codegen.interface import describe_model, input_axes
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.frontend.profiles import resolve_profiles
from tcsched._compiler.graph.exprs import with_axes
from tcsched._compiler.partition.choice import choose_configs
from tcsched._compiler.partition.sites import find_sites
from tcsched._compiler.partition.variants import condition_of
from tcsched._compiler.passes import prepare, run_stages
from tcsched._cuda.gpus import GPUS, Gpu
from tcsched._kernels.build import build_kernels
from tcsched._kernels.configs.complete import describe
from tcsched._kernels.configs.rank import estimate_seconds
from tcsched._kernels.cost.fallback import fallback_seconds
from tcsched._runtime.kernel import Config
from tcsched._runtime.model.manifest import Call
from tcsched._workloads.records import Workload

Shape = tuple[int, ...]

AT_A_PROFILE, ELSEWHERE, MAIN_LOOP = 1.05, 1.2, 1.05  # the most, over the static build
_IMAGE = (3, 224, 224)


def _resnet(_layers: int) -> Case:
    runs = [{"pixel_values": images(RESNET, 2)}]
    return Case(classifier(RESNET, "float32"), runs, {"pixel_values": {0: "batch"}}, longest=64)


@dataclass(frozen=True)
class Model:
    case: Callable[[int], Case]  # of so many layers
    profiles: tuple[Shape, ...]  # of its first input
    between: tuple[Shape, ...]


MODELS = {
    "bert": Model(encoders.bert_dynamic, ((1, 16), (8, 128), (32, 384)), ((2, 24), (3, 100), (24, 200))),
    "resnet50": Model(_resnet, tuple((n, *_IMAGE) for n in (1, 8, 32)), tuple((n, *_IMAGE) for n in (3, 20))),
    "vit": Model(encoders.vit_dynamic, tuple((n, *_IMAGE) for n in (1, 8, 32)), tuple((n, *_IMAGE) for n in (3, 20))),
}


@dataclass(frozen=True)
class Launch:
    """A tensor-core call at one size of the inputs."""

    workload: Workload  # at that size
    built_as: Workload
    config: Config
    seconds: float


class Build:
    """What the library would launch. Its fallback kernels are the same on every GPU, and with any profiles."""

    def __init__(self, program: Any, name: str, shape: Shape | None) -> None:
        imported = load_model(program, shape and {name: shape})
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")
        self._name, self._target, self._axes = name, target, input_axes(imported["main"])
        self._manifest = describe_model(imported, GPUS["a100"], target)
        self._prepared = prepare(imported)
        self._fallback = self._fallback_calls()

    def _fallback_calls(self) -> list[Call]:
        compilation = Compilation(GPUS["a100"], self._target, None, manifests={"main": self._manifest}, axes=self._axes)
        mod, _ = call_unbuilt_kernels(*find_sites(self._prepared, compilation.gpu))
        with self._target:
            run_stages(mod, "share", "weights", "fallback", compilation=compilation)
        assert compilation.manifest
        return compilation.manifest.calls

    def _sizes(self, shape: Shape) -> tuple[dict[str, int], dict[str, int]]:
        """By the manifest's names, and by the module's."""
        (sizes,) = resolve_profiles([self._manifest], [{self._name: shape}])
        return sizes, {own: sizes[shown] for own, shown in self._axes.items()}

    def planned(self, gpu: Gpu, profiles: Sequence[Shape] = ()) -> Compilation:
        compilation = Compilation(gpu, self._target, None, profiles=[self._sizes(each)[1] for each in profiles])
        choose_configs(self._prepared, compilation)
        return compilation

    def launches(self, compilation: Compilation, shape: Shape) -> Iterator[Launch]:
        _, sizes = self._sizes(shape)
        for site in (site for site in compilation.planned if site.match and not site.declined):
            extents = {key: with_axes(dim, sizes) for key, dim in site.match.extents.items()}
            (variant,) = (each for each in site.variants if holds(condition_of(each.boxes), extents))
            workload, config = variant.workload.resized(**extents), compilation.choices[variant.workload].config
            yield Launch(workload, variant.built_as, config, estimate_seconds(workload, compilation.gpu, config))

    def fallback(self, gpu: Gpu, shape: Shape) -> list[tuple[Call, float]]:
        sizes, _ = self._sizes(shape)
        figures = ((call, evaluate(call.moved_bytes, sizes), evaluate(call.flops, sizes)) for call in self._fallback)
        return [(call, fallback_seconds(gpu, call.launches, *each, call.schedule)) for call, *each in figures]

    def seconds(self, compilation: Compilation, shape: Shape) -> float:
        fallback = sum(seconds for _, seconds in self.fallback(compilation.gpu, shape))
        return fallback + sum(launch.seconds for launch in self.launches(compilation, shape))


def slowest_of_each_kind(pairs: list[tuple[Launch, Launch]]) -> list[tuple[Launch, Launch]]:
    """For each operator and template, the workload that the model spends most time in."""
    spent: Counter[Workload] = Counter()
    for _, static in pairs:
        spent[static.workload] += static.seconds  # type: ignore[assignment]
    rising = sorted(pairs, key=lambda pair: spent[pair[1].workload])
    return list({(static.workload.op, static.config["template"]): (own, static) for own, static in rising}.values())


def main_loop_ratios(pairs: list[tuple[Launch, Launch]], gpu: Gpu) -> Iterator[tuple[Launch, float]]:
    """Of the instructions for each MMA, since the compiler may unroll one loop further than the other."""
    for pair in {pair[0].workload: pair for pair in pairs}.values():
        kernels = build_kernels((each.built_as, gpu, each.config, "given") for each in pair)
        names = (each.running_at(pair[0].workload.extents).launches[0].name for each in kernels)
        dynamic, static = map(count_cubin, (each.cubin for each in kernels), names)
        if static.loop and dynamic.loop:  # a short reduction is unrolled whole, and has no main loop
            yield pair[0], (1 + dynamic.other_per_mma) / (1 + static.other_per_mma)


def compare(name: str, gpus: list[Gpu], layers: int, loops: str, verbose: bool) -> Iterator[bool]:
    model = MODELS[name]
    program = exported_program(model.case(layers), "float16")
    first_input = program.graph_signature.user_inputs[0]
    dynamic = Build(program, first_input, None)
    plans = {gpu: (dynamic.planned(gpu, model.profiles), dynamic.planned(gpu)) for gpu in gpus}
    for shape in sorted((*model.profiles, *model.between)):
        static, is_profile = Build(program, first_input, shape), shape in model.profiles
        for gpu, (with_profiles, without) in plans.items():
            fixed = static.planned(gpu)
            seconds = static.seconds(fixed, shape)
            ratio, by_default = (dynamic.seconds(plan, shape) / seconds for plan in (with_profiles, without))
            cells, is_met = ["", ""], ratio <= (AT_A_PROFILE if is_profile else ELSEWHERE) and by_default <= ELSEWHERE
            pairs = list(zip(dynamic.launches(with_profiles, shape), static.launches(fixed, shape), strict=True))
            if is_profile:
                same = sum(own.config["template"] == other.config["template"] for own, other in pairs)
                counted = {"all": pairs, "slowest": slowest_of_each_kind(pairs), "none": []}[loops]
                ratios = list(main_loop_ratios(counted, gpu))
                worst = max((ratio for _, ratio in ratios), default=0)
                cells = [f"{same} of {len(pairs)}", f"{worst:.3f}" if ratios else ""]
                is_met = is_met and same == len(pairs) and worst <= MAIN_LOOP
            size = "×".join(map(str, shape[: 1 if shape[1:] == _IMAGE else 2])) + " (profile)" * is_profile
            figures = f"{seconds * 1e6:,.0f}", f"{ratio:.3f}", f"{by_default:.3f}", *cells
            click.echo(f"| {' | '.join((name, size, gpu.name, *figures, 'met' if is_met else 'MISSED'))} |")
            if verbose and is_profile:
                _print_differences(pairs, ratios, dynamic.fallback(gpu, shape), static.fallback(gpu, shape))
            yield is_met


def _print_differences(
    pairs: list[tuple[Launch, Launch]], loops: list[tuple[Launch, float]], *fallbacks: list[tuple[Call, float]]
) -> None:
    lines = [f"main loop {ratio:.3f}: {own.workload}, {describe(own.config)}" for own, ratio in loops]
    for own, static in pairs:
        if own.workload.at() != static.workload or own.config != static.config:
            lines += [
                f"{each.workload}, {describe(each.config)}, {each.seconds * 1e6:.1f} µs" for each in (own, static)
            ]
    for kind, calls in zip(("dynamic", "static"), fallbacks, strict=True):
        lines.append(f"{kind} fallback: {len(calls)} calls, {sum(seconds for _, seconds in calls) * 1e6:.1f} µs")
    click.echo("\n".join(f"    {line}" for line in dict.fromkeys(lines)))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--gpu", "gpus", multiple=True, type=click.Choice(list(GPUS)), default=("a100", "h100", "b200"))
@click.option("--layers", default=12, show_default=True, help="Of the transformers.")
@click.option("--loops", type=click.Choice(["slowest", "all", "none"]), default="slowest", help="The kernels to build.")
@click.option("--verbose", is_flag=True, help="Show what differs from the static build at each profile.")
def main(names: tuple[str, ...], gpus: tuple[str, ...], layers: int, loops: str, verbose: bool) -> None:
    columns = (
        "Model",
        "Size",
        "GPU",
        "Static, µs",
        "With profiles",
        "With none",
        "Same template",
        "Main loop",
        "Targets",
    )
    click.echo(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with torch.no_grad():
        met = [
            each
            for name in names or MODELS
            for each in compare(name, [GPUS[gpu] for gpu in gpus], layers, loops, verbose)
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
