"""A JPEG decoder that reads only the part of an image under a crop, and the index that makes this possible.

Terms from the JPEG standard that these files use:

- A *block* is 8×8 samples of one component (Y, Cb or Cr), stored as 64 DCT coefficients in zigzag order. The first
  is the *DC* coefficient, which is coded as its difference from the previous block's (the *predictor*). The other 63
  are the *AC* coefficients.
- An *MCU* (minimum coded unit) is one to four luma blocks and the Cb and Cr blocks that cover the same pixels.
- The *scan* is the Huffman-coded data of all MCUs, row by row. Each *symbol* in it gives a *run* of zero coefficients
  and the size in bits of the value that follows, or says that the rest of the block is zero (*end of block*).
- A *restart marker* interrupts the scan at a byte boundary and resets the predictors.

The writer calls `markers.py` and `indexer.py`; the loader calls `decoder.py`.
"""
