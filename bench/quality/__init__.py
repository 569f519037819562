"""`int8-attention quality`: how far each kernel moves the finished videos of a small trained model."""
