"""Run the requested sections, and print one Markdown table for each."""

import argparse
import os
import platform
import tempfile
from importlib import import_module
from pathlib import Path

# {section name, as the docs cite it: "module.function"}. The function takes an empty scratch directory and yields the
# rows of a table, header first. Modules are imported on demand, since some need torch, a browser or a peer library.
SECTIONS = {
    "embedding": "embedding.benchmark_embedding",
    "commands": "commands.benchmark_commands",
    "second_stage": "second_stage.benchmark_second_stage",
    "scale": "commands.benchmark_scaling",
    "features": "commands.benchmark_clinical_features",
    "study_kinds": "study_kinds.benchmark_study_kinds",
    "serving": "server.benchmark_http_api",
    "reviewing": "server.benchmark_review_page",
    "cold_fit": "embedding.benchmark_cold_fit",
    "throughput": "throughput.benchmark_throughput",
    "gpu": "gpu.benchmark_gpu",
    "studies": "commands.benchmark_studies",
    "image_size": "image_inputs.benchmark_resolution_search",
    "quality": "quality.benchmark_quality",
    "coverage": "calibration.benchmark_class_coverage",
    "referral": "calibration.benchmark_referral",
    "auroc": "small_studies.benchmark_cross_validated_auroc",
    "readings": "interventions.benchmark_interventions",
    "residual": "residual.benchmark_residual",
    "wrong_interventions": "interventions.benchmark_incorrect_interventions",
    "checklists": "interventions.benchmark_checklists",
    "cases": "cases.benchmark_appendix_cases",
    "poolers": "cases.benchmark_poolers",
    "case_guarantees": "cases.benchmark_case_guarantees",
    "grades": "grades.benchmark_grades",
    "multilabel": "multilabel.benchmark_appendix_labels",
    "multilabel_fits": "multilabel.benchmark_multilabel_fits",
    "multilabel_guarantees": "multilabel.benchmark_multilabel_guarantees",
    "views": "views.benchmark_views",
    "views_in_use": "views.benchmark_views_in_use",
    "missing_views": "views.benchmark_missing_views",
    "regions": "image_inputs.benchmark_regions",
    "volumes": "volumes.benchmark_lidc_accuracy",
    "volume_costs": "volumes.benchmark_volume_costs",
    "folds": "small_studies.benchmark_cross_validation",
    "transfer": "small_studies.benchmark_threshold_transfer",
    "intervals": "small_studies.benchmark_interval_coverage",
    "against": "small_studies.benchmark_paired_tests",
    "labels": "quality.benchmark_label_errors",
    "new_site": "calibration.benchmark_site_adaptation",
    "baselines": "baselines.benchmark_baselines",
    "discovery": "discovery.benchmark_discovery",
    "ablation": "ablation.benchmark_ablation",
}


def run_section(name: str, scratch_directory: Path) -> None:
    module_name, function_name = SECTIONS[name].split(".")
    generate_rows = getattr(import_module(f"benchmarks.{module_name}"), function_name)
    for index, row in enumerate(generate_rows(scratch_directory)):
        print("| " + " | ".join(row) + " |", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")


def main() -> None:
    section_names = ", ".join(SECTIONS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print one Markdown table per section.")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {section_names} (default: all)")
    arguments = parser.parse_args()
    if unknown_sections := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"unknown section {', '.join(unknown_sections)}: choose from {section_names}")
    if not os.environ.get("CLEARCBM_DATA"):
        parser.error("CLEARCBM_DATA is not set: set it to the directory of the data sets in docs/results.md")
    from clearcbm.utils.parallel import get_cpu_count

    print(f"{platform.platform()}, {get_cpu_count()} cores")
    with tempfile.TemporaryDirectory() as scratch_root:
        for name in arguments.sections or SECTIONS:
            print(f"\n## {name}\n", flush=True)
            (scratch_directory := Path(scratch_root, name)).mkdir()
            run_section(name, scratch_directory)


if __name__ == "__main__":
    main()
