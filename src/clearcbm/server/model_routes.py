"""The routes that need a model: stateless prediction, and the review of predictions in the queue."""

from functools import lru_cache
from typing import Annotated

from fastapi import FastAPI, Response

from clearcbm.api.case import Case
from clearcbm.data.text import find_name_index
from clearcbm.explain.contributions import RESIDUAL_LABEL
from clearcbm.reporting.case.images import project_layer, render_heat_map
from clearcbm.reporting.model.rules import DEFAULT_MAX_LINES
from clearcbm.server.case_display import CaseDisplay
from clearcbm.server.case_payload import build_case_payload, list_instance_positions
from clearcbm.server.case_routes import CaseResponder, create_responder_dependency
from clearcbm.server.image_routes import OVERLAY_SIZE, IndexQuery, build_image_response, compute_region_crop
from clearcbm.server.queue import ReviewQueue
from clearcbm.server.schemas import (
    CaseView,
    ClassDecisionBody,
    CovariatesForm,
    InterventionsBody,
    LabelBody,
    LabelDecisionsBody,
    OrjsonResponse,
    Prediction,
    PredictionRequest,
    create_upload_dependency,
    declare_response,
)
from clearcbm.server.uploads import Upload
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.errors import InputError


def _create_upload_dependency(queue: ReviewQueue) -> object:
    reads_volumes = queue.model.calibrated_model.volume_settings is not None
    return create_upload_dependency(queue.export_table.column_mapping, reads_volumes)


def add_stateless_routes(app: FastAPI, queue: ReviewQueue) -> None:
    model = queue.model.calibrated_model
    UploadForm = Annotated[Upload, _create_upload_dependency(queue)]

    @app.get("/api/rules")
    def get_rules(all: bool = False) -> Response:
        rules = queue.model.rules(None if all else DEFAULT_MAX_LINES)
        return OrjsonResponse({label: rule.to_dict() for label, rule in rules.items()})

    @app.post("/api/predict", responses=declare_response(Prediction))
    def predict_case(upload: UploadForm, covariates: CovariatesForm) -> Response:
        """Return the prediction record of one case. For an unreadable image, it has `error` and status 422."""
        with queue.predict_upload(upload) as case:
            if case.error:
                return OrjsonResponse(case.to_dict(), 422)
            return OrjsonResponse(case.correct(covariates).to_dict())

    @app.post("/api/correct", responses=declare_response(Prediction))
    def apply_interventions(case: PredictionRequest, edits: InterventionsBody) -> Response:
        """Return the record `case` with the concept interventions `edits` applied."""
        return OrjsonResponse(Case.from_dict(model, case.model_dump()).correct(edits).to_dict())

    @app.post("/api/counterfactual")
    def find_counterfactual(case: PredictionRequest, label: LabelBody) -> Response:
        """Return the smallest set of interventions that makes `label` the predicted class of the record `case`."""
        return OrjsonResponse(vars(Case.from_dict(model, case.model_dump()).counterfactual(label)))


def add_review_routes(app: FastAPI, queue: ReviewQueue) -> None:
    Responder = Annotated[CaseResponder, create_responder_dependency(queue)]
    UploadForm = Annotated[Upload, _create_upload_dependency(queue)]

    @app.post("/api/cases", responses=declare_response(CaseView))
    def add_upload(upload: UploadForm, covariates: CovariatesForm, responder: Responder) -> Response:
        """Store a case's files and add it to the queue."""
        case_id = queue.add_upload(upload, covariates, responder.context)
        return responder.build_response(case_id)

    @app.delete("/api/cases/{case_id}")
    def remove_upload(case_id: str) -> Response:
        """Delete an uploaded image and remove it from the queue."""
        queue.remove_upload(case_id)
        return OrjsonResponse({"removed": case_id})

    @app.post("/api/cases/{case_id}/decide", responses=declare_response(CaseView))
    def save_decision(
        case_id: str, responder: Responder, label: ClassDecisionBody = None, labels: LabelDecisionsBody = None
    ) -> Response:
        return responder.build_response(case_id, queue.save_decision(case_id, label, responder.context, labels))

    @app.post("/api/cases/{case_id}/what-if", responses=declare_response(CaseView))
    def preview_interventions(case_id: str, edits: InterventionsBody, responder: Responder) -> Response:
        """Return the case with `edits` applied after its saved interventions. Nothing is saved."""
        queue.verify_case(case_id)
        return OrjsonResponse(build_case_payload(queue, case_id, responder.context, responder.contrast_class, edits))

    @app.get("/api/cases/{case_id}/counterfactual")
    def find_case_counterfactual(case_id: str, label: str) -> Response:
        return OrjsonResponse(vars(queue.get_corrected_case(case_id).counterfactual(label)))


def add_heat_map_route(app: FastAPI, queue: ReviewQueue, display: CaseDisplay) -> None:
    @lru_cache(maxsize=16)
    def compute_heat_maps(case_id: str, index: int, label: str | None) -> dict[str, FloatArray]:
        image = display.get_image(case_id, index)
        case = queue.load_case(case_id, image.source)
        positions = list_instance_positions(case)
        if image.frame is None or (image.source, image.frame) not in positions:
            raise InputError(f"image {index} of case {case_id} is not an input of the model, so it has no heat map")
        return case.heat_maps(close_up=True, label=label, instance=positions.index((image.source, image.frame)))

    @app.get("/api/cases/{case_id}/heat", response_class=Response)
    def get_heat_map(case_id: str, concept: str, label: str | None = None, index: IndexQuery = 0) -> Response:
        """Return a transparent PNG overlay for the score named `concept`, or for the "(residual)" of class `label`."""
        heat_maps = compute_heat_maps(case_id, index, label)
        names = list(heat_maps)
        name = names[find_name_index(concept, names, "concept")]
        overlay = render_heat_map(heat_maps[name], 1 if name == RESIDUAL_LABEL else queue.cases[case_id].concepts[name])
        crop = compute_region_crop(display, case_id, index)
        return build_image_response(project_layer(overlay, crop, OVERLAY_SIZE) if crop else overlay, "png")
