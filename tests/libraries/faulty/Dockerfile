# The base image already holds torch and torchvision.
ARG BASE=loaderbench/base
FROM ${BASE}
