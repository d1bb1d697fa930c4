# PyTorch and FAISS bring their own CUDA libraries, so the host needs only a driver: docker run --gpus all --ipc=host
FROM python:3.11-slim

# torch.compile builds its kernels with a C++ compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/hubert-lightning
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY conf conf
COPY src src
COPY data_pipelines data_pipelines
RUN pip install --no-cache-dir -c constraints.txt '.[beam,dashboard,faces]'

WORKDIR /work
ENTRYPOINT ["hubert"]
