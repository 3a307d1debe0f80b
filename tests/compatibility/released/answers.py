"""The queries whose results the v2 directory stores. They use the documented interface, which every release keeps."""

import json

FEATURE_MODELS = ("referral", "folds", "checklist", "fixed-checklist", "codebook", "site")
IMAGE_MODELS = ("images", "region")


def collect_answers(model, name, directory):
    """Return the results of the model `name` on the tables in `directory`, as JSON data."""
    if name in IMAGE_MODELS:
        inputs = {"inputs": directory / "images.csv"}
        intervention = {"colour": "pink"}
    else:
        table = "codebook-cases.csv" if name == "codebook" else "cases.csv"
        inputs = {"inputs": directory / table, "features": directory / "features.npy"}
        intervention = {"veil": "yes", "redness": 4} if name == "codebook" else {"veil": "yes"}

    def to_records(cases):
        return [case.to_dict() | {"image": None} for case in cases]

    cases = model.predict(**inputs)
    answers = {
        "records": to_records(cases),
        "with_table_interventions": to_records(model.predict(**inputs, readings=True)),
        "with_one_intervention": to_records(case.correct(intervention) for case in cases),
        "recalibrated_sets": [case.label_set for case in model.calibrate(confidence=0.8).predict(**inputs)],
        "questions": [case.next_question() for case in cases],
        "counterfactuals": [case.counterfactual(model.classes[0]).edits for case in cases],
        "rules": {label: rule.to_dict() for label, rule in model.rules(None).items()},
        "metrics": model.evaluation and {key: model.evaluation[key] for key in ("top1", "auroc", "coverage")},
    }
    return json.loads(json.dumps(answers))
