# One image for the operator, the sidecar and the init container.
ARG BASE=python:3.12-slim

# Extracts the dependency list, so that other edits to pyproject.toml keep the dependency layer.
FROM ${BASE} AS requirements
COPY pyproject.toml /
RUN python3 -c 'import tomllib; p = tomllib.load(open("/pyproject.toml", "rb"))["project"]; \
print(*p["dependencies"], *p["optional-dependencies"]["operator"], sep="\n")' > /requirements.txt

FROM ${BASE} AS build
# For a package mirror. Build arguments stay in an image's history, so give no password here.
ARG PIP_INDEX_URL
ARG PIP_CERT
RUN python3 -m venv /opt/drafttable \
 && /opt/drafttable/bin/pip install --no-cache-dir 'hatchling>=1.27'
COPY . /src
RUN /opt/drafttable/bin/pip install --no-cache-dir --no-index --no-deps --no-build-isolation \
      --ignore-installed --root /out /src

FROM ${BASE}
ARG PIP_INDEX_URL
ARG PIP_CERT
ENV PATH=/opt/drafttable/bin:$PATH PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
COPY --from=requirements /requirements.txt /opt/drafttable/
# pip compiles what it installs, but python:*-slim ships its standard library without bytecode.
RUN python3 -m venv /opt/drafttable \
 && /opt/drafttable/bin/pip install --no-cache-dir -r /opt/drafttable/requirements.txt \
 && python3 -c 'import compileall, re, sysconfig; \
compileall.compile_dir(sysconfig.get_path("stdlib"), quiet=2, rx=re.compile("/(tests?|site-packages)/"))'
# An arbitrary uid has no passwd entry, so getpass.getuser(), which kopf calls, needs USER.
ENV USER=drafttable HOME=/tmp
USER 65532:65532
CMD ["python3", "-m", "drafttable_operator"]
COPY --from=build /out/opt/drafttable /opt/drafttable
