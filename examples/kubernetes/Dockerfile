# vLLM with Tutti's connector and the `tutti` command. Its build context is `dist/`, with one wheel
# and one tarball that were built on a machine whose glibc is no newer than this image's.
FROM vllm/vllm-openai:v0.35.0
COPY tutti_storage-*.whl tutti-*.tar.gz /tmp/tutti/
RUN python3 -m pip install --no-cache-dir /tmp/tutti/*.whl \
    && tar -C /usr/local --strip-components=1 -xf /tmp/tutti/*.tar.gz \
    && rm -r /tmp/tutti
