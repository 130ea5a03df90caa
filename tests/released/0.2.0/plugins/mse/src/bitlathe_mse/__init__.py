from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, ObserverManifest, Options


class MseOptions(Options):
    clip_steps: int = Field(31, ge=2, le=1000, description="Candidate scales for each group.")
    clip_min: float | None = Field(
        None, gt=0, le=1, description="The narrowest range tried, as a share. Default: by bits."
    )


MANIFEST = ObserverManifest(
    api_version=1,
    summary="Searches for the clip with the least error, weighing columns by importance.",
    implementation="bitlathe_mse._observer:Mse",
    options=MseOptions,
    features=GRID_FEATURES | {"ranges", "panels"},
)
