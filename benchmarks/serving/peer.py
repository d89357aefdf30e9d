"""The server that a user of commit 8d8b5dd would write: FastAPI around `predict`."""

import os

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import oarlock as ol

model = ol.serving.load(os.environ["MODEL"])
app = FastAPI()


# A plain `def` would run in FastAPI's threads, which is slower.
@app.post("/v1/models/clicks:predict")
async def predict(request: Request):
    body = await request.json()
    return JSONResponse({"predictions": model.predict(body["instances"]).tolist()})
