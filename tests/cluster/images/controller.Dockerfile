# A server's image also has the client library of its version.
ARG BASE
FROM $BASE
COPY *.py /app/
ENTRYPOINT ["python", "/app/controller.py"]
CMD []
