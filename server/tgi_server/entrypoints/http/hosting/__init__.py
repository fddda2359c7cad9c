"""The routes that SageMaker, Vertex AI and KServe call. Each hands its work to TGI's or OpenAI's route."""
