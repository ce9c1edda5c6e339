"""Mock endpoints: `uvicorn --factory mock_endpoints:create_app --port 8002`"""

from collections import defaultdict

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, JsonValue


class Trouble(BaseModel):
    status: int
    times: int
    retry_after: str | None = None


def create_app() -> FastAPI:
    app = FastAPI(title="Mock endpoints")
    received: dict[str, list[JsonValue]] = defaultdict(list)
    troubles: dict[str, Trouble] = {}

    @app.post("/endpoints/{name}")
    async def receive(name: str, request: Request) -> None:
        if (trouble := troubles.get(name)) and trouble.times > 0:
            trouble.times -= 1
            headers = {"Retry-After": trouble.retry_after} if trouble.retry_after else None
            raise HTTPException(trouble.status, headers=headers)
        received[name].append(await request.json())

    @app.put("/endpoints/{name}/trouble")
    async def set_trouble(name: str, trouble: Trouble) -> None:
        troubles[name] = trouble

    @app.get("/endpoints")
    async def get_received() -> dict[str, list[JsonValue]]:
        return received

    return app
