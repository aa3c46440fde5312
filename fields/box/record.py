"""How boxes are stored, which their field and their decoders both need to know."""

import numpy as np

#: A sample's record, which keypoints use too.
#: Corners are measured on a canvas of `height` by `width`, which is stretched over the image. So a
#: canvas of 1 by 1 means that they are fractions. One of 0 by 0 means that they are the stored image's own pixels.
BOXES_RECORD = np.dtype([("data_ptr", "<u8"), ("count", "<u4"), ("height", "<u4"), ("width", "<u4")])
#: One of the boxes behind `data_ptr`.
BOX = np.dtype([("left", "<f4"), ("top", "<f4"), ("right", "<f4"), ("bottom", "<f4"), ("label", "<i4")])
#: The attribute that is scaled with the image. Attributes are stored after all boxes, one whole column after another.
AREA = "area"
