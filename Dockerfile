# A server for a CPU. This file has not been built, because no Docker engine was at hand.
#
#   docker build -t anyshift .
#   docker run -p 8000:8000 -e ANYSHIFT_TOKEN -v "$PWD/model:/model:ro" anyshift
FROM python:3.12-slim

RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch torchvision
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source[serve]"

# A named volume on /data can hold --state, --collect and --log.
RUN useradd --create-home anyshift && install -d -o anyshift /data
USER anyshift
WORKDIR /data

EXPOSE 8000
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["anyshift", "serve", "--host", "0.0.0.0", "--device", "cpu"]
CMD ["/model"]
