apiVersion: v2
name: tgi-hpu
description: A Text Generation Inference server for Intel Gaudi and the CPU
type: application
version: 0.1.0
appVersion: 0.1.0
