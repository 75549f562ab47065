# From the repository's root: docker build --file deploy/Dockerfile --tag raincap .
FROM python:3.14-slim

COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source[video,mqtt,notify,serve]" \
    && useradd --uid 1000 --create-home raincap \
    && install --directory --owner raincap /data

USER raincap
# The captioner is downloaded and prepared here on the first start.
ENV HF_HOME=/data/models
VOLUME /data
ENTRYPOINT ["raincap"]
CMD ["watch", "--config", "/config/cameras.toml", "--output", "/data/rows.jsonl", "--save", "/data/frames"]
