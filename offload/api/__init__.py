"""The parts of `LLM`: a call's options, the runtime that calls share, and the thread that serves asyncio."""
