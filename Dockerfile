FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/muster \
 && /opt/muster/bin/pip install --no-cache-dir --constraint constraints.txt ".[production,s3,sso]"

FROM python:3.11-slim
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home muster \
 && install -d -o muster -g muster /data /secrets
COPY --from=build /opt/muster /opt/muster
ENV PATH=/opt/muster/bin:$PATH MUSTER_DATA=/data PYTHONUNBUFFERED=1
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8470
CMD ["muster", "web", "--host", "0.0.0.0"]
