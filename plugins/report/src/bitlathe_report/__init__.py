from pydantic import Field

from bitlathe.manifest import ListenerManifest, Options

DATA_FILE, PAGE_FILE = "report.json", "report.html"
CARD_FILE, SOURCE_CARD_FILE = "README.md", "README.source.md"


class ReportOptions(Options):
    report_samples: int | None = Field(
        None,
        ge=0,
        description="Held-out sequences to score. Default: 2, or a short one without calibration.",
    )
    base_model: str | None = Field(
        None,
        pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$",
        description="The source's Hub id, for the card of a model that was read from a folder.",
    )


MANIFEST = ListenerManifest(
    api_version=1,
    summary="Adds a JSON report, a page of plots and a model card to each checkpoint.",
    implementation="bitlathe_report._listener:Report",
    options=ReportOptions,
    files=(DATA_FILE, PAGE_FILE, CARD_FILE, SOURCE_CARD_FILE),
    timed_files=(DATA_FILE, PAGE_FILE),
)
