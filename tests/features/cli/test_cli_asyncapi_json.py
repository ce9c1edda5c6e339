import json

import pytest


def test_asyncapi_writes_json_whatever_a_model_holds(unibus, write):
    write(
        "app.py",
        """
        from math import inf, nan
        from pydantic import BaseModel, Field
        from unibus import Bus, Topic

        class Reading(BaseModel):
            top: float = Field(inf, le=inf, examples=[nan, 1.5])
            low: float = nan

        bus, readings = Bus(), Topic("readings", Reading)
        """,
    )
    document = json.loads(unibus("asyncapi", "app").out, parse_constant=pytest.fail)
    top = document["components"]["schemas"]["Reading"]["properties"]["top"]
    assert top["examples"] == [1.5] and "maximum" not in top
