# docker build -t tilegym . && docker run --gpus all tilegym
# The host needs NVIDIA driver 580 or later. The CUDA libraries and both compilers come as wheels.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04

# Triton builds its launcher with a C compiler and Python's headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /opt/tilegym
COPY pyproject.toml setup.py requirements.txt README.md LICENSE ./
COPY tilegym tilegym
COPY modeling modeling
RUN pip install --no-cache-dir '.[compiler,cuda,transformers]'

RUN useradd --create-home tilegym
USER tilegym
CMD ["python", "modeling/demo.py"]
