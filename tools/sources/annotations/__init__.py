"""Images with annotated objects as a source: COCO's JSON, YOLO and Pascal VOC."""
